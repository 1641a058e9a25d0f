//! What takes the place of `shareable` where there is no `memfd`. No block can be made.

#[derive(Default)]
pub(crate) struct Arena;

pub(crate) struct SharedBlock {
    pub address: u64,
    pub size: u64,
}

impl Arena {
    pub fn allocate(&mut self, _size: u64, _identity: u8) -> Option<SharedBlock> {
        None
    }

    pub fn export(&self, _block: &mut SharedBlock) -> Option<i32> {
        None
    }
}

impl SharedBlock {
    pub fn import(_descriptor: i32) -> Option<(Self, u8)> {
        None
    }

    pub fn clear(&self, _offset: u64, _bytes: &[u8]) -> bool {
        false
    }
}
