//! The subset of the CUDA driver API that gpu-probe needs.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char},
    ptr::null,
    sync::OnceLock,
    time::Duration,
};

use anyhow::{Context as _, bail};
use libloading::Library;

/// A kernel that spins for the nanoseconds in its parameter, excluding the clock jumps during other
/// processes' time slices.
const SPIN_KERNEL_PTX: &CStr = c".version 6.0
.target sm_60
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
  .reg .s64 %left, %before, %now, %step;
  .reg .pred %ran, %early;
  ld.param.s64 %left, [nanoseconds];
  mov.u64 %now, %globaltimer;
again:
  mov.b64 %before, %now;
  mov.u64 %now, %globaltimer;
  sub.s64 %step, %now, %before;
  setp.lt.s64 %ran, %step, 50000;
  @%ran sub.s64 %left, %left, %step;
  setp.gt.s64 %early, %left, 0;
  @%early bra again;
  ret;
}";

macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        static FUNCTION: OnceLock<Option<unsafe extern "C" fn($($type),*) -> u32>> = OnceLock::new();
        // SAFETY: each use states the function's signature in cuda.h, and passes live pointers. The
        // library is never unloaded.
        let code = unsafe {
            let find = || $library.get(stringify!($name).as_bytes()).ok().map(|symbol| *symbol);
            FUNCTION.get_or_init(find).map_or(NOT_FOUND, |function| function($($argument),*))
        };
        check_code(stringify!($name), code)
    }};
}

const NOT_FOUND: u32 = 500;

fn check_code(call: &str, code: u32) -> anyhow::Result<()> {
    match code {
        0 => Ok(()),
        2 => bail!("{call}: CUDA_ERROR_OUT_OF_MEMORY"),
        100 => bail!("{call}: CUDA_ERROR_NO_DEVICE"),
        101 => bail!("{call}: CUDA_ERROR_INVALID_DEVICE"),
        _ => bail!("{call}: CUDA error {code}"),
    }
}

pub struct MemoryInfo {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// A GPU's primary context, current on this thread.
pub struct Context(&'static Library);

impl Context {
    pub fn open(ordinal: i32) -> anyhow::Result<Self> {
        // SAFETY: NVIDIA's library and the simulated one are both made to be loaded at run time.
        let library = unsafe { Library::new("libcuda.so.1") }.context("cannot load CUDA")?;
        let library: &Library = Box::leak(Box::new(library));
        let mut device = 0;
        let mut context = 0;
        let device_out = &raw mut device;
        let context_out = &raw mut context;
        call!(library, cuInit(0 => u32))?;
        call!(library, cuDeviceGet(device_out => *mut i32, ordinal => i32))?;
        call!(library, cuDevicePrimaryCtxRetain(context_out => *mut usize, device => i32))?;
        call!(library, cuCtxSetCurrent(context => usize))?;
        Ok(Self(library))
    }

    pub fn get_memory_info(&self) -> anyhow::Result<MemoryInfo> {
        let mut info = MemoryInfo {
            free_bytes: 0,
            total_bytes: 0,
        };
        let free = &raw mut info.free_bytes;
        let total = &raw mut info.total_bytes;
        call!(self.0, cuMemGetInfo_v2(free => *mut u64, total => *mut u64)).map(|()| info)
    }

    /// The memory is held until the process ends.
    pub fn allocate(&self, bytes: u64) -> anyhow::Result<()> {
        let mut address = 0;
        let output = &raw mut address;
        call!(self.0, cuMemAlloc_v2(output => *mut u64, bytes => u64))
    }

    /// Returns a closure that launches one kernel of `duration`, with the grid width in its
    /// argument.
    pub fn create_launcher(
        &self,
        api: LaunchApi,
        duration: Duration,
    ) -> anyhow::Result<impl Fn(u32) -> anyhow::Result<()>> {
        let function = self.load_spin_function()?;
        let stream =
            create_handle(|output| call!(self.0, cuStreamCreate(output => *mut usize, 0 => u32)))?;
        let launch = move |api, grid_width| {
            self.launch(
                api,
                function,
                grid_width,
                stream,
                duration.as_nanos() as u64,
            )
        };
        let graph = (api == LaunchApi::Graph)
            .then(|| self.capture_graph(stream, || launch(LaunchApi::Plain, 1)))
            .transpose()?;
        Ok(move |grid_width| match graph {
            Some(graph) => call!(self.0, cuGraphLaunch(graph => usize, stream => usize)),
            None => launch(api, grid_width),
        })
    }

    fn load_spin_function(&self) -> anyhow::Result<usize> {
        let image = SPIN_KERNEL_PTX.as_ptr();
        let module = create_handle(
            |output| call!(self.0, cuModuleLoadData(output => *mut usize, image => *const c_char)),
        )?;
        create_handle(|output| {
            call!(self.0, cuModuleGetFunction(
                output => *mut usize, module => usize, c"spin".as_ptr() => *const c_char
            ))
        })
    }

    fn launch(
        &self,
        api: LaunchApi,
        function: usize,
        grid_width: u32,
        stream: usize,
        nanoseconds: u64,
    ) -> anyhow::Result<()> {
        let parameters = [&raw const nanoseconds];
        let parameters = parameters.as_ptr();
        let config = LaunchConfig {
            sizes: [grid_width, 1, 1, 1, 1, 1, 0],
            stream,
            attributes: [0; 2],
        };
        match api {
            LaunchApi::Plain | LaunchApi::Graph => call!(self.0, cuLaunchKernel(
                function => usize, grid_width => u32, 1 => u32, 1 => u32,
                1 => u32, 1 => u32, 1 => u32, 0 => u32,
                stream => usize, parameters => *const *const u64, null() => *const u8
            )),
            LaunchApi::Cooperative => call!(self.0, cuLaunchCooperativeKernel(
                function => usize, grid_width => u32, 1 => u32, 1 => u32,
                1 => u32, 1 => u32, 1 => u32, 0 => u32,
                stream => usize, parameters => *const *const u64
            )),
            LaunchApi::Extended => call!(self.0, cuLaunchKernelEx(
                &config => *const LaunchConfig, function => usize, parameters => *const *const u64, null() => *const u8
            )),
        }
    }

    /// Returns an executable graph.
    fn capture_graph(
        &self,
        stream: usize,
        submit_work: impl Fn() -> anyhow::Result<()>,
    ) -> anyhow::Result<usize> {
        call!(self.0, cuStreamBeginCapture_v2(stream => usize, 0 => u32))?;
        submit_work()?;
        let graph = create_handle(
            |output| call!(self.0, cuStreamEndCapture(stream => usize, output => *mut usize)),
        )?;
        create_handle(
            |output| call!(self.0, cuGraphInstantiateWithFlags(output => *mut usize, graph => usize, 0 => u64)),
        )
    }

    pub fn synchronize(&self) -> anyhow::Result<()> {
        call!(self.0, cuCtxSynchronize())
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LaunchApi {
    Plain,
    Extended,
    Cooperative,
    Graph,
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    sizes: [u32; 7],
    stream: usize,
    attributes: [usize; 2],
}

fn create_handle(create: impl FnOnce(*mut usize) -> anyhow::Result<()>) -> anyhow::Result<usize> {
    let mut handle = 0;
    create(&raw mut handle).map(|()| handle)
}
