//! Shapes, dtypes and lists of indices.

use peer_dlpack::internal::pending_fences;
use peer_dlpack::{DType, Device, Element, Tensor};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFrozenSet, PyList, PySet};

use crate::dlpack::order::Order;
use crate::dlpack::owners::Owners;
use crate::dlpack::producer::Producer;
use crate::runtime::error::{OrRaise, type_name};
use crate::runtime::interpreter::released;
use crate::runtime::mover;
use crate::runtime::signals::{text_of, tolerate};

/// A sequence of lengths, or one length.
pub fn read_shape(object: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    match tolerate(object.py(), object.try_iter())? {
        Some(_) => read_sequence("shape", object),
        None => Ok(vec![read_integer("shape", object)?]),
    }
}

/// A name, or a dtype of PyTorch, NumPy, CuPy or JAX.
pub fn read_dtype(object: &Bound<'_, PyAny>) -> PyResult<DType> {
    let class_name = object.getattr_opt(intern!(object.py(), "__name__"))?;
    let name = text_of(class_name.as_ref().unwrap_or(object))?;
    let name = name.strip_prefix("torch.").unwrap_or(&name);
    name.trim_end_matches('_').parse().or_raise()
}

/// A sequence of integers, or any library's array of them on the host. `role` names it in an error.
pub fn read_indices(role: &str, object: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    let py = object.py();
    if !object.hasattr(intern!(py, "__dlpack__"))? {
        return read_sequence(role, object);
    }
    let producer = Producer::new(object.clone())?;
    if producer.device != Device::Cpu {
        return Err(PyValueError::new_err(format!(
            "{role} is on {}, but is checked on the host; pass a list or a host array",
            producer.device
        )));
    }
    // The order goes unused: as in PyTorch, pinned indices are read with no wait for any stream.
    let array = &producer.source(&mut Order::empty()?, &Owners::default())?;
    match (array.shape(), array.dtype()) {
        // An array made from an empty list is of floats.
        ([0], _) => Ok(Vec::new()),
        ([_], DType::I64) => read_array::<i64>(py, role, array),
        ([_], DType::I32) => read_array::<i32>(py, role, array),
        ([_], DType::I16) => read_array::<i16>(py, role, array),
        ([_], DType::I8) => read_array::<i8>(py, role, array),
        ([_], DType::U64) => read_array::<u64>(py, role, array),
        ([_], DType::U32) => read_array::<u32>(py, role, array),
        ([_], DType::U16) => read_array::<u16>(py, role, array),
        ([_], DType::U8) => read_array::<u8>(py, role, array),
        ([_], dtype) => Err(PyTypeError::new_err(format!(
            "{role} must hold integers, not {dtype}"
        ))),
        (shape, _) => Err(PyValueError::new_err(format!(
            "{role} must have one axis, but its shape is {shape:?}"
        ))),
    }
}

fn read_array<T: Element + Into<i128>>(
    py: Python<'_>,
    role: &str,
    array: &Tensor,
) -> PyResult<Vec<usize>> {
    let gathered;
    // A slice would wait for pending moves with the GIL held.
    let is_idle = pending_fences(array, true).or_raise()?.is_empty();
    let elements = match is_idle.then(|| array.as_slice::<T>()) {
        Some(Ok(elements)) => elements,
        _ => {
            let mover = mover::get()?;
            gathered = released(py, |_| mover.to_vec::<T>(array))?;
            &gathered
        }
    };
    match elements.iter().find(|&&it| it.into() < 0) {
        Some(&negative) => Err(out_of_range(role, &negative.into().to_string())),
        None => Ok(elements.iter().map(|&it| it.into() as usize).collect()),
    }
}

fn read_sequence(role: &str, object: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    if let Ok(list) = object.cast_exact::<PyList>() {
        return list.iter().map(|it| read_integer(role, &it)).collect();
    }
    // A set has no order in which to pair its items.
    let is_set = object.is_instance_of::<PySet>() || object.is_instance_of::<PyFrozenSet>();
    let Some(items) = tolerate(object.py(), object.try_iter())?.filter(|_| !is_set) else {
        return Err(PyTypeError::new_err(format!(
            "{role} must be a sequence or an array of integers, not {}",
            type_name(object)
        )));
    };
    items.map(|it| read_integer(role, &it?)).collect()
}

#[inline]
fn read_integer(role: &str, object: &Bound<'_, PyAny>) -> PyResult<usize> {
    let py = object.py();
    match object.extract::<i64>().map(usize::try_from) {
        Ok(Ok(number)) if !object.is_exact_instance_of::<PyBool>() => Ok(number),
        Ok(Err(_)) => Err(out_of_range(role, &text_of(object)?)),
        Err(error) if error.is_instance_of::<PyOverflowError>(py) => {
            Err(out_of_range(role, &text_of(object)?))
        }
        Err(error) if !error.is_instance_of::<PyTypeError>(py) => Err(error),
        _ => Err(PyTypeError::new_err(format!(
            "{role} must hold integers, not {}",
            type_name(object)
        ))),
    }
}

fn out_of_range(role: &str, number: &str) -> PyErr {
    PyValueError::new_err(format!(
        "{role} has {number}, which is out of range; nothing counts from the end"
    ))
}
