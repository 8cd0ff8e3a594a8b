//! Inspection and formatting of API server errors.

/// Formats the error chain, with the API server's status message in place of the client's wrapper.
pub fn format_error(error: &anyhow::Error) -> String {
    let mut messages = Vec::<String>::new();
    for cause in error.chain() {
        match cause.downcast_ref() {
            Some(kube::Error::Api(status)) => {
                return [messages, vec![status.message.trim().into()]]
                    .concat()
                    .join(": ");
            }
            _ if messages
                .last()
                .is_some_and(|last| last.contains(&cause.to_string())) => {}
            _ => messages.push(cause.to_string()),
        }
    }
    messages.join(": ")
}

pub fn has_status_code(error: &anyhow::Error, code: u16) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == code)
}
