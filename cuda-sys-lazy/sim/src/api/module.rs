//! Modules and their variables.

use std::collections::HashMap;
use std::sync::Arc;

use super::Function;
use super::device::COMPUTE_CAPABILITY;
use crate::clock::Uses;
use crate::ffi::{In, Out};
use crate::handle::Handle;
use crate::memory::{Origin, Place};
use crate::ptx::{self, Ptx, Variable};
use crate::session::Session;
use crate::state::State;
use crate::status::*;
use crate::violation::Kind;

const INFO_LOG: u32 = 3;
const ERROR_LOG: u32 = 5;
/// How a cubin, a fatbin and a fatbin's wrapper start.
const BINARY_MAGIC: [[u8; 4]; 3] = [
    *b"\x7fELF",
    0xBA55_ED50_u32.to_le_bytes(),
    0x4662_43B1_u32.to_le_bytes(),
];

pub(crate) struct Module {
    pub context: Handle,
    pub launches: Uses,
    pub target: u32,
    pub constant_bytes: u64,
    entries: HashMap<String, Handle>,
    variables: Arc<[Variable]>,
    /// The memory of each variable that has been asked for.
    places: HashMap<String, Place>,
}

/// The options of `cuModuleLoadDataEx`.
#[derive(Clone, Copy)]
pub(crate) struct JitOptions {
    pub count: u32,
    pub keys: In<u32>,
    pub values: Out<usize>,
}

impl JitOptions {
    fn value(self, key: u32) -> Outcome<Option<Out<usize>>> {
        for index in 0..self.count as usize {
            if self.keys.at(index)? == key {
                check_argument(!self.values.is_null(), "options with no values")?;
                return Ok(Some(self.values.offset(index)));
            }
        }
        Ok(None)
    }

    /// Fills the log of `key`, if there is one. The next key is its size, which becomes the bytes used.
    fn write_log(self, key: u32, text: &str) -> Outcome {
        let (Some(buffer), Some(size)) = (self.value(key)?, self.value(key + 1)?) else {
            return Ok(());
        };
        let (buffer, capacity) = (buffer.cast::<Out<u8>>().get()?, size.get()? as i32);
        if buffer.is_null() || capacity <= 0 {
            return Ok(());
        }
        buffer.set_text(text, capacity)?;
        size.set(text.len().min(capacity as usize - 1))
    }
}

impl State {
    pub fn module(&self, handle: Handle) -> Outcome<&Module> {
        self.modules
            .get(&handle)
            .ok_or_else(|| self.stale("module", handle))
    }

    /// The address and size of a module's variable. It gets its memory when first asked for.
    pub fn variable(&mut self, handle: Handle, name: &str) -> Outcome<(u64, u64)> {
        let module = self.module(handle)?;
        let (context, variables) = (self.parent_of(module.context), module.variables.clone());
        let variable = variables
            .iter()
            .find(|it| it.name == name)
            .ok_or(NOT_FOUND)?;
        if let Some(place) = module.places.get(name) {
            return Ok((place.base, variable.size));
        }
        let initial = (variable.initial.as_ref())
            .filter(|_| variable.size > 0)
            .ok_or_else(|| not_modelled(format_args!("the initialiser of {name}")))?;
        let origin = if variable.is_managed {
            Origin::Managed
        } else {
            Origin::Device
        };
        let device = self.context(context)?.device;
        let memory = self.allocate(origin, variable.size, device, context, None)?;
        memory.is_variable = true;
        memory.storage.fill(0..variable.size, [0; 4]);
        memory.storage.write(0, initial);
        let place = memory.place(memory.base);
        (self.modules.entry(handle)).and_modify(|it| _ = it.places.insert(name.to_owned(), place));
        Ok((place.base, variable.size))
    }

    /// The declarations of `text`, or the status and log of a compiler that refuses it.
    fn compile(&self, text: &str) -> Result<Ptx, (u32, String)> {
        let ptx = ptx::parse(text).map_err(|error| (INVALID_PTX, error.to_string()))?;
        // CUDA 12 brought PTX 8, and CUDA 13 PTX 9.
        let newest = (self.spec.version / 1000).max(12) as u32 - 4;
        if ptx.major_version > newest {
            let log = format!("error: this driver reads PTX up to version {newest}");
            return Err((UNSUPPORTED_PTX_VERSION, log));
        }
        if ptx.target > COMPUTE_CAPABILITY {
            let log =
                format!("error: the target is newer than the device, sm_{COMPUTE_CAPABILITY}");
            return Err((INVALID_PTX, log));
        }
        Ok(ptx)
    }
}

impl Session<'_> {
    pub fn module_load_data(
        &mut self,
        out: Out<Handle>,
        image: In<u8>,
        options: Option<JitOptions>,
    ) -> Outcome {
        self.module_load(out, &image.terminated()?, options)
    }

    pub fn module_load_file(&mut self, out: Out<Handle>, path: In<u8>) -> Outcome {
        let image = std::fs::read(path.text()?).map_err(|_| FILE_NOT_FOUND)?;
        let text = image.split(|byte| *byte == 0).next().unwrap_or_default();
        self.module_load(out, text, None)
    }

    fn module_load(
        &mut self,
        out: Out<Handle>,
        image: &[u8],
        options: Option<JitOptions>,
    ) -> Outcome {
        let context = self.current()?;
        if BINARY_MAGIC.iter().any(|magic| image.starts_with(magic)) {
            return Err(not_modelled("a module that is not PTX"));
        }
        let text = String::from_utf8_lossy(image);
        require(
            text.contains(".version") || text.contains(".entry"),
            INVALID_IMAGE,
        )?;
        require(self.spec.jit, JIT_COMPILATION_DISABLED)?;
        let compiled = self.compile(&text);
        if let Some(options) = options {
            options.write_log(INFO_LOG, "")?;
            options.write_log(ERROR_LOG, compiled.as_ref().err().map_or("", |it| &it.1))?;
        }
        let ptx = compiled.map_err(|(status, _)| status)?;
        self.block_behind_flag_waits()?;
        let handle = self.new_handle();
        out.set(handle)?;
        let mut entries = HashMap::new();
        for entry in ptx.entries {
            let function = self.new_handle();
            entries.insert(entry.name.clone(), function);
            self.functions
                .insert(function, Function::new(handle, entry));
        }
        let module = Module {
            context,
            launches: Uses::default(),
            target: ptx.target,
            constant_bytes: ptx.constant_bytes,
            entries,
            variables: ptx.variables.into(),
            places: HashMap::new(),
        };
        self.modules.insert(handle, module);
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
        let places: Vec<_> = module.places.values().copied().collect();
        let variables = places.iter().filter_map(|place| self.memory.at(*place));
        let user = (variables.map(|memory| &memory.uses))
            .chain([&module.launches])
            .find_map(|uses| uses.not_before(&self.host));
        if let Some(user) = user {
            let message =
                format!("cuModuleUnload unloads a module before the host has waited for {user}");
            self.log.report(Kind::UseAfterFree, message);
        }
        places
            .into_iter()
            .for_each(|place| self.memory.remove(place));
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

    pub fn module_global(
        &mut self,
        address: Out<u64>,
        size: Out<u64>,
        module: Handle,
        name: In<u8>,
    ) -> Outcome {
        self.current()?;
        self.health(self.module(module)?.context)?;
        let variable = self.variable(module, &name.text()?)?;
        address.set_if_wanted(variable.0);
        size.set_if_wanted(variable.1);
        Ok(())
    }
}
