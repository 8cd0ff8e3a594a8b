//! User-visible names of the enums in Kerf's custom resources.

use std::fmt;

use serde::Serialize;

/// Displays a unit variant under its serialized name, which is part of the API. `Debug` output is not.
pub struct SerializedName<T>(pub T);

impl<T: Serialize> fmt::Display for SerializedName<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.serialize(formatter)
    }
}
