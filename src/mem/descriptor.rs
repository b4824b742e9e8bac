//! Memory descriptors.

/// What `fi_mr_desc` gives, on every kind of endpoint: a region's local key or its number, by value.
///
/// It is not a pointer to the region, since programs pass stale or arbitrary descriptors where they need none. One is
/// never followed, so a wrong one harms no memory: it names no region that has the buffer, or the device refuses its key.
#[derive(Clone, Copy, Default)]
pub struct Descriptor(pub usize);

impl Descriptor {
    /// The upper half says what the lower one is. A descriptor is never null, nor an address that a program can have.
    const DEVICE_KEY: usize = 0xffff_ff01;
    const NOTHING: usize = 0xffff_ff02;
    const REGION_NUMBER: usize = 0xffff_ff03;

    pub const UNPINNED: Self = Self(Self::NOTHING << 32);

    /// For the endpoints on which the device takes the application's buffers as they come.
    pub fn of_device_key(key: u32) -> Self {
        Self(Self::DEVICE_KEY << 32 | key as usize)
    }

    /// For RDM endpoints on a device.
    pub fn of_region_number(number: u32) -> Self {
        Self(Self::REGION_NUMBER << 32 | number as usize)
    }

    /// Whether what should be an array's address is a descriptor (`base::quirks`).
    #[inline(always)]
    pub fn is_one(address: usize) -> bool {
        address >> 40 == Self::NOTHING >> 8
    }

    #[inline(always)]
    pub fn device_key(self) -> Option<u32> {
        (self.0 >> 32 == Self::DEVICE_KEY).then_some(self.0 as u32)
    }

    #[inline(always)]
    pub fn region_number(self) -> Option<u32> {
        (self.0 >> 32 == Self::REGION_NUMBER).then_some(self.0 as u32)
    }
}
