//! `peer-dlpack info --symbols`. It makes no driver call but the one for the version.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use cuda_sys_lazy::Driver;
use serde::Serialize;

use crate::output::Report;

/// Each function's unsuffixed name, and the export in use.
#[derive(Serialize)]
pub struct Symbols(BTreeMap<&'static str, Option<&'static str>>);

impl Symbols {
    pub fn gather() -> Result<Self> {
        let symbols = Driver::global()?.symbols().into_iter();
        Ok(Self(symbols.map(|it| (it.name, it.export)).collect()))
    }
}

impl fmt::Display for Symbols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, export) in &self.0 {
            writeln!(f, "{name} {}", export.unwrap_or("missing"))?;
        }
        Ok(())
    }
}

impl Report for Symbols {
    fn failure(&self) -> Option<String> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::Symbols;

    /// The simulator's shared library has every export, so the program's own tests see none missing.
    #[test]
    fn a_function_that_the_driver_lacks_is_listed_as_missing() {
        let symbols = Symbols([("cuA", Some("cuA_v2")), ("cuB", None)].into());
        assert_eq!(symbols.to_string(), "cuA cuA_v2\ncuB missing\n");
        let json = serde_json::to_string(&symbols).unwrap();
        assert_eq!(json, r#"{"cuA":"cuA_v2","cuB":null}"#);
    }
}
