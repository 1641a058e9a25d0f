//! The bytes of an allocation.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::{Mappings, SharedBlock};
use crate::thread::lock;

/// What fresh memory holds.
pub(crate) const POISON: u8 = 0xCD;
const PAGE: u64 = 64 << 10;
const FILL_CHUNK: u64 = 4 * PAGE;
const HOST_ALIGNMENT: usize = 4096;
/// Poisoning all of a large host block would commit it.
const MOST_POISONED: usize = 4 << 20;

pub(crate) enum Page {
    Uniform(u8),
    Bytes(Box<[u8]>),
}

/// Host memory that the simulator owns.
pub(crate) struct HostBlock {
    start: usize,
    layout: Layout,
}

impl HostBlock {
    pub fn new(size: u64) -> Option<Self> {
        let size = usize::try_from(size).ok()?;
        // Aligned by hand: with a large alignment the allocator would touch every page to zero it.
        let layout = Layout::from_size_align(size.checked_add(HOST_ALIGNMENT)?, 1).ok()?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc_zeroed(layout) } as usize;
        let block = (start != 0).then(|| Self { start, layout })?;
        // SAFETY: `size` bytes follow the aligned address.
        unsafe { (block.address() as *mut u8).write_bytes(POISON, size.min(MOST_POISONED)) };
        Some(block)
    }

    pub fn address(&self) -> u64 {
        self.start.next_multiple_of(HOST_ALIGNMENT) as u64
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { dealloc(self.start as *mut u8, self.layout) };
    }
}

/// Callers keep every access within the allocation, and flags aligned to their width.
pub(crate) enum Storage {
    /// Device memory. A page that was never written takes no room.
    Sparse {
        size: u64,
        pages: HashMap<u64, Page>,
    },
    /// Memory that the host can reach too: ours, or registered and so valid until it is unregistered.
    Host {
        address: u64,
        _block: Option<HostBlock>,
    },
    /// Device memory that other processes can map.
    Shared(SharedBlock),
    /// A reservation, whose bytes are those of what is mapped in it.
    Mapped(Mappings),
}

impl Storage {
    pub fn sparse(size: u64) -> Self {
        let pages = HashMap::new();
        Self::Sparse { size, pages }
    }

    /// Poisons only the ends of `block`, since all of it would commit its pages.
    pub fn poisoned(block: SharedBlock) -> Self {
        let ends = [0, block.size - HOST_ALIGNMENT as u64];
        let mut storage = Self::Shared(block);
        (ends.iter()).for_each(|&end| storage.write(end, &[POISON; HOST_ALIGNMENT]));
        storage
    }

    pub fn mappings(&self) -> Option<&Mappings> {
        match self {
            Self::Mapped(mappings) => Some(mappings),
            _ => None,
        }
    }

    pub fn mappings_mut(&mut self) -> Option<&mut Mappings> {
        match self {
            Self::Mapped(mappings) => Some(mappings),
            _ => None,
        }
    }

    /// Whether a thread or another process may be watching the byte at `offset`.
    pub fn is_watched(&self, offset: u64) -> bool {
        let mut is_watched = matches!(self, Self::Host { .. } | Self::Shared(_));
        if let Self::Mapped(mappings) = self {
            mappings.each(offset, 1, |it, at, _| is_watched = lock(it).is_watched(at));
        }
        is_watched
    }

    pub fn read(&self, mut offset: u64, mut into: &mut [u8]) {
        match self {
            // SAFETY: the range lies within the live host memory (see the type).
            Self::Host { address, .. } | Self::Shared(SharedBlock { address, .. }) => unsafe {
                into.as_mut_ptr()
                    .copy_from((address + offset) as *const u8, into.len());
            },
            Self::Mapped(mappings) => {
                mappings.each(offset, into.len(), |it, at, part| {
                    lock(it).read(at, &mut into[part])
                });
            }
            Self::Sparse { pages, .. } => {
                while !into.is_empty() {
                    let start = (offset % PAGE) as usize;
                    let (part, rest) = into.split_at_mut(into.len().min(PAGE as usize - start));
                    match pages.get(&(offset / PAGE)) {
                        None => part.fill(POISON),
                        Some(Page::Uniform(byte)) => part.fill(*byte),
                        Some(Page::Bytes(bytes)) => {
                            part.copy_from_slice(&bytes[start..start + part.len()])
                        }
                    }
                    offset += part.len() as u64;
                    into = rest;
                }
            }
        }
    }

    pub fn write(&mut self, mut offset: u64, mut from: &[u8]) {
        match self {
            Self::Shared(block) if block.clear(offset, from) => {}
            // SAFETY: the range lies within the live host memory (see the type).
            Self::Host { address, .. } | Self::Shared(SharedBlock { address, .. }) => unsafe {
                ((*address + offset) as *mut u8).copy_from(from.as_ptr(), from.len());
            },
            Self::Mapped(mappings) => {
                mappings.each(offset, from.len(), |it, at, part| {
                    lock(it).write(at, &from[part])
                });
            }
            Self::Sparse { size, pages } => {
                while !from.is_empty() {
                    let (index, start) = (offset / PAGE, (offset % PAGE) as usize);
                    let length = (*size - index * PAGE).min(PAGE) as usize;
                    let (part, rest) = from.split_at(from.len().min(length - start));
                    pages
                        .entry(index)
                        .or_insert(Page::Uniform(POISON))
                        .write(length, start, part);
                    offset += part.len() as u64;
                    from = rest;
                }
            }
        }
    }

    /// Writes `pattern` over and over.
    pub fn fill(&mut self, bytes: Range<u64>, pattern: [u8; 4]) {
        let chunk = pattern.repeat((bytes.end - bytes.start).min(FILL_CHUNK).div_ceil(4) as usize);
        for start in bytes.clone().step_by(FILL_CHUNK as usize) {
            self.write(
                start,
                &chunk[..(bytes.end - start).min(FILL_CHUNK) as usize],
            );
        }
    }

    /// Reads a flag of 4 or 8 bytes, which the host may be storing to.
    pub fn load(&self, offset: u64, width: u64) -> u64 {
        match self {
            // SAFETY: the flag is aligned and within the live host memory (see the type).
            Self::Host { address, .. } | Self::Shared(SharedBlock { address, .. }) => unsafe {
                match width {
                    4 => AtomicU32::from_ptr((address + offset) as *mut u32)
                        .load(SeqCst)
                        .into(),
                    _ => AtomicU64::from_ptr((address + offset) as *mut u64).load(SeqCst),
                }
            },
            Self::Mapped(mappings) => {
                let mut value = 0;
                mappings.each(offset, 1, |it, at, _| value = lock(it).load(at, width));
                value
            }
            Self::Sparse { .. } => {
                let mut bytes = [0; 8];
                self.read(offset, &mut bytes[..width as usize]);
                u64::from_le_bytes(bytes)
            }
        }
    }

    /// Changes a flag atomically and returns its old value.
    pub fn update(&mut self, offset: u64, width: u64, change: &dyn Fn(u64) -> u64) -> u64 {
        if let Self::Mapped(mappings) = self {
            let mut old = 0;
            mappings.each(offset, 1, |it, at, _| {
                old = lock(it).update(at, width, change)
            });
            return old;
        }
        loop {
            let old = self.load(offset, width);
            let new = change(old);
            let (Self::Host { address, .. } | Self::Shared(SharedBlock { address, .. })) = self
            else {
                self.write(offset, &new.to_le_bytes()[..width as usize]);
                return old;
            };
            let at = *address + offset;
            // SAFETY: the flag is aligned and within the live host memory (see the type).
            let stored = unsafe {
                match width {
                    4 => AtomicU32::from_ptr(at as *mut u32)
                        .compare_exchange(old as u32, new as u32, SeqCst, SeqCst)
                        .is_ok(),
                    _ => AtomicU64::from_ptr(at as *mut u64)
                        .compare_exchange(old, new, SeqCst, SeqCst)
                        .is_ok(),
                }
            };
            if stored {
                return old;
            }
        }
    }
}

impl Page {
    fn write(&mut self, length: usize, start: usize, part: &[u8]) {
        if part.len() == length && part[1..] == part[..length - 1] {
            *self = Self::Uniform(part[0]);
            return;
        }
        match self {
            Self::Bytes(bytes) => bytes[start..start + part.len()].copy_from_slice(part),
            Self::Uniform(byte) => {
                let mut bytes = vec![*byte; length];
                bytes[start..start + part.len()].copy_from_slice(part);
                *self = Self::Bytes(bytes.into());
            }
        }
    }
}
