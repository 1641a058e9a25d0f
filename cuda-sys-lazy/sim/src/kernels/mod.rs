//! Kernels, as named host functions.

mod builtin;
mod launch;
mod pack;

use std::collections::HashMap;
use std::sync::Arc;

use crate::ptx::Entry;
use crate::state::State;
use crate::status::{Outcome, not_modelled};

pub(crate) use launch::Invocation;
pub use launch::Launch;

pub(crate) struct Kernel {
    pub parameter_sizes: Vec<usize>,
    body: Box<dyn Fn(&mut Launch<'_>) + Send + Sync>,
}

impl Kernel {
    pub fn new(
        parameter_sizes: &[usize],
        body: impl Fn(&mut Launch<'_>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            parameter_sizes: parameter_sizes.to_vec(),
            body: Box::new(body),
        })
    }
}

pub(crate) fn builtin() -> HashMap<String, Arc<Kernel>> {
    builtin::KERNELS
        .iter()
        .map(|&(name, sizes, body)| (name.to_owned(), Kernel::new(sizes, body)))
        .collect()
}

impl State {
    /// What runs in place of `entry`. A twin with other parameters is that of another kernel of the same name.
    pub fn twin_of(&self, entry: &Entry) -> Outcome<Arc<Kernel>> {
        let sizes: Vec<_> = entry.parameters.iter().map(|it| it.1 as usize).collect();
        let twin = self.kernels.get(&entry.name);
        match twin.filter(|twin| sizes.is_empty() || sizes.starts_with(&twin.parameter_sizes)) {
            Some(twin) => Ok(twin.clone()),
            None if self.spec.skips_kernels => Ok(Kernel::new(&sizes, |_| ())),
            None => Err(not_modelled(format_args!(
                "without a twin or `kernels=skip`, kernel {} with parameters of {sizes:?} bytes",
                entry.name
            ))),
        }
    }
}
