//! Modules and kernel launches. PTX is searched for entry names, never run.

use std::collections::HashMap;

use crate::clock::Uses;
use crate::ffi::{In, Out};
use crate::handle::Handle;
use crate::kernels::Invocation;
use crate::session::Session;
use crate::status::*;
use crate::violation::Kind;
use crate::work::Work;

pub(crate) struct Module {
    pub context: Handle,
    entries: HashMap<String, Handle>,
    pub launches: Uses,
}

#[derive(Clone)]
pub(crate) struct Function {
    pub module: Handle,
    name: String,
}

fn entry_names(ptx: &str) -> impl Iterator<Item = &str> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '$';
    ptx.split(".entry")
        .skip(1)
        .filter_map(move |rest| rest.trim_start().split(|c| !is_name(c)).next())
}

impl Session<'_> {
    fn module(&self, handle: Handle) -> Outcome<&Module> {
        self.modules
            .get(&handle)
            .ok_or_else(|| self.stale("module", handle))
    }

    pub fn module_load(&mut self, out: Out<Handle>, image: In<u8>) -> Outcome {
        let context = self.current()?;
        let ptx = image.text()?;
        require(
            ptx.contains(".version") || ptx.contains(".entry"),
            INVALID_IMAGE,
        )?;
        require(self.spec.jit, JIT_COMPILATION_DISABLED)?;
        self.block_behind_flag_waits()?;
        let module = self.new_handle();
        out.set(module)?;
        let mut entries = HashMap::new();
        for name in entry_names(&ptx) {
            let function = self.new_handle();
            entries.insert(name.to_owned(), function);
            self.functions.insert(
                function,
                Function {
                    module,
                    name: name.to_owned(),
                },
            );
        }
        self.modules.insert(
            module,
            Module {
                context,
                entries,
                launches: Uses::default(),
            },
        );
        Ok(())
    }

    pub fn module_unload(&mut self, handle: Handle) -> Outcome {
        let module = self.module(handle)?;
        let context = self.bound()?;
        if module.context != context {
            return Err(misuse(
                INVALID_CONTEXT,
                Kind::WrongContext,
                "the module's context is not current",
            ));
        }
        if let Some(launch) = module.launches.not_before(&self.host) {
            let message =
                format!("cuModuleUnload unloads a module before the host has waited for {launch}");
            self.log.report(Kind::UseAfterFree, message);
        }
        self.modules.remove(&handle);
        self.functions
            .retain(|_, function| function.module != handle);
        self.block_behind_flag_waits()?;
        self.health(context)
    }

    pub fn module_function(&self, out: Out<Handle>, module: Handle, name: In<u8>) -> Outcome {
        let module = self.module(module)?;
        self.health(module.context)?;
        out.set(*module.entries.get(&name.text()?).ok_or(NOT_FOUND)?)
    }

    pub fn launch(
        &mut self,
        function: Handle,
        [grid, block]: [[u32; 3]; 2],
        stream: Handle,
        parameters: In<In<u8>>,
        extra: usize,
    ) -> Outcome {
        let Function { module, name } = self
            .functions
            .get(&function)
            .cloned()
            .ok_or_else(|| self.stale("function", function))?;
        let (current, lane) = (self.current()?, self.lane(stream)?);
        if self.module(module)?.context != current || self.lanes[lane].context != current {
            return Err(misuse(
                INVALID_HANDLE,
                Kind::WrongContext,
                "function and stream must be of the current context",
            ));
        }
        let within = |sizes: [u32; 3], limits: [u32; 3]| {
            sizes
                .iter()
                .zip(limits)
                .all(|(size, limit)| (1..=limit).contains(size))
        };
        let fits = within(grid, [i32::MAX as u32, 65535, 65535]) && within(block, [1024, 1024, 64]);
        check_argument(
            fits && block.iter().product::<u32>() <= 1024,
            "the grid or block is empty or too large",
        )?;
        if extra != 0 {
            return Err(not_modelled("passing parameters through `extra`"));
        }
        let kernel = self
            .kernels
            .get(&name)
            .cloned()
            .ok_or_else(|| not_modelled(format_args!("kernel {name}")))?;
        let sizes = kernel.parameter_sizes.iter().enumerate();
        let parameters = sizes
            .map(|(index, size)| parameters.at(index)?.bytes(*size))
            .collect::<Outcome<_>>()?;
        let id = self.new_id();
        self.submit(
            lane,
            Work::Kernel(Invocation {
                name,
                kernel,
                grid,
                block,
                parameters,
                module,
                arguments_id: id,
                id,
            }),
        )
    }
}
