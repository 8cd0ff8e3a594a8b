//! CUDA's handle types, and the queries that the limiter makes on them.

use crate::interpose::{DriverResult, call_with_output};

pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_READY: u32 = 600;

macro_rules! handles {
    ($($name:ident($type:ty)),*) => {$(
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub $type);
    )*};
}

handles!(
    Device(i32),
    Context(usize),
    Stream(usize),
    Pool(usize),
    Event(usize)
);

imports! { CUDA, resolve_imports:
    fn cuCtxGetCurrent(context: &mut Context);
    fn cuCtxGetDevice(device: &mut Device);
    fn cuCtxPopCurrent_v2(context: &mut Context);
    fn cuCtxPushCurrent_v2(context: Context);
    fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: Device);
    fn cuDeviceGetCount(count: &mut i32);
    fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: Device);
    fn cuStreamGetCtx(stream: Stream, context: &mut Context);
    fn cuStreamIsCapturing(stream: Stream, status: &mut u32);
    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32);
}

impl Device {
    pub fn list_all() -> impl Iterator<Item = Self> {
        (0..call_with_output(cuDeviceGetCount).unwrap_or_default()).map(Self)
    }

    #[inline]
    pub fn current() -> DriverResult<Self> {
        call_with_output(cuCtxGetDevice)
    }

    /// For a MIG device, returns its own UUID and not its parent GPU's.
    pub fn get_uuid(self) -> DriverResult<u128> {
        call_with_output(|uuid| cuDeviceGetUuid_v2(uuid, self)).map(u128::from_be_bytes)
    }

    /// Returns the maximum number of resident threads.
    pub fn get_max_thread_count(self) -> u64 {
        const MULTIPROCESSORS: u32 = 16;
        const THREADS_PER_MULTIPROCESSOR: u32 = 39;
        let get_attribute = |attribute_id| {
            call_with_output(|value| cuDeviceGetAttribute(value, attribute_id, self))
                .unwrap_or_default() as u64
        };
        get_attribute(MULTIPROCESSORS) * get_attribute(THREADS_PER_MULTIPROCESSOR)
    }
}

impl Context {
    /// Returns a null handle if no context is current.
    #[inline]
    pub fn current() -> Self {
        call_with_output(cuCtxGetCurrent).unwrap_or_default()
    }

    /// Calls `operation` with this context current.
    pub fn with_current<T>(self, operation: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        if self == Self::current() {
            return operation();
        }
        cuCtxPushCurrent_v2(self)?;
        let result = operation();
        call_with_output(cuCtxPopCurrent_v2).and(result)
    }
}

pub struct StreamOwner {
    pub context: Context,
    pub device: Device,
}

impl Stream {
    pub const NULL: Self = Self(0);
    pub const PER_THREAD: Self = Self(2);

    /// Whether the handle refers to a default stream of the current context.
    #[inline]
    pub fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }

    pub fn get_owner(self) -> DriverResult<StreamOwner> {
        let context = call_with_output(|context| cuStreamGetCtx(self, context))?;
        Ok(StreamOwner {
            context,
            device: context.with_current(Device::current)?,
        })
    }

    /// False if work on the stream would be captured into a graph, or rejected.
    pub fn executes_work(self) -> bool {
        call_with_output(|status| cuStreamIsCapturing(self, status)) == Ok(0)
    }
}

/// Calls `operation` in the relaxed capture mode. In other modes, many CUDA calls fail while any
/// stream is being captured, and invalidate the capture. The limiter's calls do not affect the
/// graph.
pub fn with_relaxed_capture<T>(operation: impl FnOnce() -> T) -> T {
    const RELAXED: u32 = 2;
    let mut mode = RELAXED;
    let exchange_result = cuThreadExchangeStreamCaptureMode(&mut mode);
    let result = operation();
    let _ = exchange_result.and_then(|()| cuThreadExchangeStreamCaptureMode(&mut mode));
    result
}

/// `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct MemoryLocation {
    kind: u32,
    id: i32,
}

impl MemoryLocation {
    /// `None` for host memory.
    pub fn device(self) -> Option<Device> {
        const DEVICE: u32 = 1;
        const DEVICE_SUBSET: u32 = 6;
        match self.kind {
            DEVICE => Some(Device(self.id)),
            DEVICE_SUBSET => Some(Device(self.id & 0xff)),
            _ => None,
        }
    }
}

/// The leading fields of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct MemoryProperties {
    pub allocation_type: u32,
    handle_types: u32,
    pub location: MemoryLocation,
}
