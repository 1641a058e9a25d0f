//! Host memory that other processes can map. It needs no driver.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::{io, mem, ptr, slice};

use super::pages::available_bytes;
use crate::error::{Error, ErrorKind, Result, system_error};

/// A mapping of a `memfd` that no one can shrink, so that no access to it can fault. It holds no
/// descriptor. Another process may write it at any time.
pub struct SharedMemory {
    address: u64,
    bytes: usize,
}

impl SharedMemory {
    /// New zeroed memory, of which only the pages that are touched take room, and its descriptor.
    pub fn create(bytes: usize) -> Result<(Self, OwnedFd)> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is terminated.
        let raw = checked("memfd_create", unsafe {
            libc::memfd_create(c"shared".as_ptr(), flags)
        })?;
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(raw) };
        (file.set_len(bytes as u64)).map_err(|error| system_error("ftruncate", &error))?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: the descriptor is open, and the command takes an integer.
        checked("fcntl", unsafe {
            libc::fcntl(raw, libc::F_ADD_SEALS, seals)
        })?;
        Ok((Self::map(file.as_fd(), bytes)?, file.into()))
    }

    /// Fails unless the host has room for `bytes` more. Touching more than that would have the
    /// process killed, and not refused.
    pub fn ensure_room(bytes: usize) -> Result<()> {
        const TOO_SMALL_TO_ASK: usize = 16 << 20;
        if bytes < TOO_SMALL_TO_ASK || available_bytes().is_none_or(|it| bytes as u64 <= it) {
            return Ok(());
        }
        let message = format!("no host memory for {bytes} shared bytes; free some or share less");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// The first `bytes` of another's `memfd`.
    pub fn import(descriptor: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let size = Self::identify(descriptor)?.1;
        if bytes == 0 || bytes as u64 > size {
            return Err(Error::invalid(format!(
                "the shared memory holds {size} bytes, and not {bytes}"
            )));
        }
        Self::map(descriptor, bytes)
    }

    /// What tells the file from all others while it is open or mapped, and its size. It fails
    /// unless the file is a `memfd` that can be mapped for good.
    pub fn identify(descriptor: BorrowedFd<'_>) -> Result<(u128, u64)> {
        let raw = descriptor.as_raw_fd();
        // SAFETY: the descriptor is open, and both outputs are plain data.
        let (seals, mode, file, system) = unsafe {
            let (mut file, mut system): (libc::stat, libc::statfs) = mem::zeroed();
            // Read the seals first, so that the size can no longer fall.
            let seals = libc::fcntl(raw, libc::F_GET_SEALS);
            checked("fstat", libc::fstat(raw, &mut file))?;
            checked("fstatfs", libc::fstatfs(raw, &mut system))?;
            (seals, libc::fcntl(raw, libc::F_GETFL), file, system)
        };
        let rights = libc::F_SEAL_SHRINK | libc::F_SEAL_WRITE | libc::F_SEAL_FUTURE_WRITE;
        // A page of `hugetlbfs` can be missing when it is touched.
        if seals == -1
            || seals & rights != libc::F_SEAL_SHRINK
            || mode & libc::O_ACCMODE != libc::O_RDWR
            || system.f_type != libc::TMPFS_MAGIC
        {
            return Err(Error::invalid(
                "the descriptor is no writable memfd that is sealed against shrinking",
            ));
        }
        let identity = u128::from(file.st_dev) << 64 | u128::from(file.st_ino);
        Ok((identity, file.st_size.unsigned_abs()))
    }

    fn map(descriptor: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let (rights, raw) = (libc::PROT_READ | libc::PROT_WRITE, descriptor.as_raw_fd());
        // SAFETY: a new mapping disturbs no memory.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, rights, libc::MAP_SHARED, raw, 0) };
        if start == libc::MAP_FAILED {
            return Err(system_error("mmap", &io::Error::last_os_error()));
        }
        let address = start.expose_provenance() as u64;
        Ok(Self { address, bytes })
    }

    /// Where it lies, from the start of a page.
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.bytes as u64
    }

    /// The memory as atomics, the only references that shared memory allows.
    pub fn words(&self) -> &[AtomicU32] {
        let start = ptr::with_exposed_provenance(self.address as usize);
        // SAFETY: the mapping is aligned and this long while `self` lives.
        unsafe { slice::from_raw_parts(start, self.bytes / size_of::<AtomicU32>()) }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: `map` made this mapping, and its owner is gone.
        unsafe { libc::munmap(start, self.bytes) };
    }
}

fn checked(call: &str, result: libc::c_int) -> Result<libc::c_int> {
    match result {
        -1 => Err(system_error(call, &io::Error::last_os_error())),
        _ => Ok(result),
    }
}
