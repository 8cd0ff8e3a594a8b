//! Rejects a selector at compile time if its intermediate values could be too large.
//!
//! The API server's cost estimate assumes an interpreter that concatenates lists without copying.
//! The `cel` crate copies, so a few hundred bytes of `cel.bind` could otherwise exhaust the
//! controller's memory.

use cel::common::ast::{
    CallExpr, EntryExpr, Expr, IdedEntryExpr, IdedExpr, LiteralValue, MapExpr, StructExpr,
};

/// The limit on the sum of all value sizes in an expression, in approximate bytes.
const MAX_COST: u64 = 8 << 20;
const ELEMENT_BYTES: u64 = 16;
const DEVICE_BYTES: u64 = 1024;
/// A regular expression may take milliseconds to compile.
const REGEX_COST: u64 = MAX_COST / 64;
pub const MAX_RANGE_LENGTH: usize = 1000;

pub fn is_within_cost_limit(expression: &IdedExpr) -> bool {
    let mut estimator = CostEstimator {
        cost: 0,
        scope: Vec::new(),
    };
    estimator.estimate_size(expression);
    estimator.cost <= MAX_COST
}

struct CostEstimator<'a> {
    cost: u64,
    scope: Vec<(&'a str, u64)>,
}

impl<'a> CostEstimator<'a> {
    /// Returns an upper bound on the size of the value. Saturates above `MAX_COST`, so no sum or
    /// product overflows.
    fn estimate_size(&mut self, expression: &'a IdedExpr) -> u64 {
        let size = match &expression.expr {
            Expr::Literal(LiteralValue::String(text)) => 1 + text.len() as u64,
            Expr::Literal(LiteralValue::Bytes(bytes)) => 1 + bytes.len() as u64,
            Expr::Literal(_) | Expr::Unspecified => 1,
            Expr::Ident(name) => self
                .scope
                .iter()
                .rfind(|(bound, _)| bound == name)
                .map_or(DEVICE_BYTES, |(_, size)| *size),
            Expr::Select(select) => self.estimate_size(&select.operand),
            Expr::List(list) => list
                .elements
                .iter()
                .map(|element| ELEMENT_BYTES + self.estimate_size(element))
                .sum(),
            Expr::Map(MapExpr { entries }) | Expr::Struct(StructExpr { entries, .. }) => {
                let get_entry_size = |entry: &'a IdedEntryExpr| match &entry.expr {
                    EntryExpr::MapEntry(entry) => {
                        ELEMENT_BYTES
                            + self.estimate_size(&entry.key)
                            + self.estimate_size(&entry.value)
                    }
                    EntryExpr::StructField(field) => {
                        ELEMENT_BYTES + self.estimate_size(&field.value)
                    }
                };
                entries.iter().map(get_entry_size).sum()
            }
            Expr::Call(call) => self.estimate_call_size(call),
            // `cel.bind` is also a comprehension, over an empty list.
            Expr::Comprehension(comprehension) => {
                let (count, element) = match &comprehension.iter_range.expr {
                    Expr::List(list) => (
                        list.elements.len() as u64,
                        list.elements
                            .iter()
                            .map(|element| self.estimate_size(element))
                            .max()
                            .unwrap_or(0),
                    ),
                    _ => {
                        let range = self.estimate_size(&comprehension.iter_range);
                        (range.div_ceil(ELEMENT_BYTES), range)
                    }
                };
                let initial = self.estimate_size(&comprehension.accu_init);
                let outer = self.scope.len();
                self.scope.extend(
                    [
                        Some(&comprehension.iter_var),
                        comprehension.iter_var2.as_ref(),
                    ]
                    .into_iter()
                    .flatten()
                    .map(|name| (&**name, element)),
                );
                self.scope.push((&comprehension.accu_var, 1));
                let total = initial
                    + count
                        * (self.estimate_size(&comprehension.loop_cond)
                            + self.estimate_size(&comprehension.loop_step));
                self.scope.truncate(outer);
                self.scope
                    .push((&comprehension.accu_var, total.min(MAX_COST + 1)));
                self.cost += total.min(MAX_COST + 1);
                let result = self.estimate_size(&comprehension.result);
                self.scope.pop();
                result
            }
        };
        self.cost += size.min(MAX_COST + 1);
        size.min(MAX_COST + 1)
    }

    fn estimate_call_size(&mut self, call: &'a CallExpr) -> u64 {
        let sizes = Vec::from_iter(
            call.target
                .as_deref()
                .into_iter()
                .chain(&call.args)
                .map(|operand| self.estimate_size(operand)),
        );
        let sum = sizes.iter().sum::<u64>().min(MAX_COST + 1);
        let get_operand_size = |index: usize| sizes.get(index).copied().unwrap_or(1);
        let is_set_function = matches!(call.target.as_deref(), Some(IdedExpr { expr: Expr::Ident(name), .. }) if name == "sets");
        if is_set_function || call.func_name == "distinct" || call.func_name.starts_with("sets.") {
            self.cost += (sum / ELEMENT_BYTES).pow(2);
        }
        match call.func_name.rsplit('.').next().unwrap_or_default() {
            "_&&_" | "_||_" | "!_" | "_==_" | "_!=_" | "@in" | "@not_strictly_false" => 1,
            "matches" | "find" => {
                self.cost += REGEX_COST;
                get_operand_size(0)
            }
            "indexOf" | "lastIndexOf" => {
                self.cost += get_operand_size(0) * get_operand_size(1) / ELEMENT_BYTES;
                1
            }
            "replace" => get_operand_size(0) * (1 + get_operand_size(2)),
            "join" => {
                get_operand_size(0)
                    + get_operand_size(0).div_ceil(ELEMENT_BYTES) * get_operand_size(1)
            }
            "format" => sum * 400,
            "split" => sum * (1 + ELEMENT_BYTES),
            "quote" => sum * 3,
            "range" => match call.args.last().map(|end| &end.expr) {
                Some(Expr::Literal(LiteralValue::Int(end))) => {
                    (**end as u64).min(MAX_RANGE_LENGTH as u64) * ELEMENT_BYTES
                }
                _ => MAX_RANGE_LENGTH as u64 * ELEMENT_BYTES,
            },
            _ => sum + 4 * ELEMENT_BYTES,
        }
    }
}
