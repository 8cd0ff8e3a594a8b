//! Initialization, device handles, and C output parameters.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::{CStr, c_char},
    ptr::NonNull,
    sync::Mutex,
};

use gpu_sim::{
    AttachError, Condition, Gpu, Machine, Module, OpenHandle,
    mig::{Instance, Profile},
    shared_state::SharedGpuState,
};
use nvml_wrapper_sys::bindings::NVML_INIT_FLAG_NO_ATTACH;

pub const UNINITIALIZED: u32 = 1;
pub const INVALID_ARGUMENT: u32 = 2;
pub const NOT_SUPPORTED: u32 = 3;
pub const NO_PERMISSION: u32 = 4;
pub const NOT_FOUND: u32 = 6;
pub const INSUFFICIENT_SIZE: u32 = 7;
pub const DRIVER_NOT_LOADED: u32 = 9;
pub const TIMEOUT: u32 = 10;
pub const CORRUPTED_INFOROM: u32 = 14;
pub const GPU_IS_LOST: u32 = 15;
pub const LIB_RM_VERSION_MISMATCH: u32 = 18;
pub const IN_USE: u32 = 19;
pub const INSUFFICIENT_RESOURCES: u32 = 23;
pub const ARGUMENT_VERSION_MISMATCH: u32 = 25;
pub const UNKNOWN: u32 = 999;

pub type NvmlResult<T = ()> = Result<T, u32>;

#[derive(Clone)]
struct Session {
    /// The number of `nvmlInit` calls without a matching `nvmlShutdown`.
    init_count: u32,
    /// The indices of the GPUs that the first `nvmlInit` found.
    attached: Vec<usize>,
}

static SESSION: Mutex<Session> = Mutex::new(Session {
    init_count: 0,
    attached: Vec::new(),
});
/// The GPUs that this process has open, keyed by index.
pub static OPEN_HANDLES: Mutex<BTreeMap<usize, OpenHandle>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(flags: u32) -> u32 {
    initialize(flags)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> u32 {
    initialize(0)
}

fn initialize(flags: u32) -> u32 {
    let Ok(machine) = Machine::read() else {
        return DRIVER_NOT_LOADED;
    };
    machine.inject_latency("nvmlInit");
    let mut session = SESSION.lock().unwrap();
    if session.init_count == 0 {
        session.attached = match machine.attach() {
            Ok(gpus) => gpus,
            Err(AttachError::NoModule) => return DRIVER_NOT_LOADED,
            Err(AttachError::VersionMismatch) => return LIB_RM_VERSION_MISMATCH,
            Err(AttachError::Forbidden) => return UNKNOWN,
        };
        if flags & NVML_INIT_FLAG_NO_ATTACH == 0 {
            // If a GPU cannot be attached, only the calls for that GPU fail.
            session
                .attached
                .iter()
                .for_each(|gpu_index| _ = attach_gpu(&machine, *gpu_index));
        }
    }
    session.init_count += 1;
    0
}

/// Opens the GPU until the session ends. Blocks while the GPU is hung.
pub fn attach_gpu(machine: &Machine, gpu_index: usize) -> NvmlResult {
    // The mutex is not held while opening, which can be slow.
    let is_attached = OPEN_HANDLES.lock().unwrap().contains_key(&gpu_index);
    if !is_attached {
        let open_handle = OpenHandle::open(machine, gpu_index).map_err(|_| UNKNOWN)?;
        OPEN_HANDLES.lock().unwrap().insert(gpu_index, open_handle);
    }
    machine.wait_while_hung(gpu_index).map(drop).ok_or(UNKNOWN)
}

crate::exports! {
    fn nvmlShutdown(_) {
        let mut session = SESSION.lock().unwrap();
        session.init_count = session.init_count.checked_sub(1).ok_or(UNINITIALIZED)?;
        OPEN_HANDLES.lock().unwrap().retain(|_, _| session.init_count > 0);
        Ok(())
    }
}

/// The low byte is the GPU's index plus one, so that the handle is never null. For a GPU instance,
/// its compute instance or its MIG device, the next byte is the first memory slice plus one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    pub fn from_gpu_index(gpu_index: usize) -> Self {
        Self(gpu_index + 1)
    }

    pub fn gpu_index(self) -> usize {
        (self.0 & 0xff).wrapping_sub(1)
    }

    pub fn with_instance(self, start: u32) -> Self {
        Self(self.0 & 0xff | (start as usize + 1) << 8)
    }

    pub fn instance_start(self) -> Option<u32> {
        ((self.0 >> 8) as u32).checked_sub(1)
    }
}

/// A GPU instance, with its profile.
pub struct MigInstance {
    pub instance: Instance,
    pub profile: Profile,
}

/// The module's load count, the index of the state file, and the UUID of the MIG device.
type StateKey = (u32, usize, Option<String>);

pub struct CallContext {
    pub machine: Machine,
    pub module: Module,
    /// The index in `machine.gpus` of each NVML index.
    pub attached: Vec<usize>,
}

impl CallContext {
    pub fn begin(name: &str) -> NvmlResult<Self> {
        let Session {
            init_count: 1..,
            attached,
        } = SESSION.lock().unwrap().clone()
        else {
            return Err(UNINITIALIZED);
        };
        let machine = Machine::read().map_err(|_| UNKNOWN)?;
        machine.inject_latency(name);
        if machine.failures.get(name) == Some(&1) {
            return Err(UNKNOWN);
        }
        Ok(Self {
            module: machine.module.clone().ok_or(UNKNOWN)?,
            machine,
            attached,
        })
    }

    pub fn get_gpu(&self, handle: Handle) -> NvmlResult<Gpu> {
        if !self.attached.contains(&handle.gpu_index()) {
            return Err(INVALID_ARGUMENT);
        }
        let gpu = self
            .machine
            .wait_while_hung(handle.gpu_index())
            .ok_or(UNKNOWN)?;
        if matches!(gpu.condition, Condition::Lost | Condition::Unbound) {
            Err(GPU_IS_LOST)
        } else {
            Ok(gpu)
        }
    }

    pub fn get_shared_state(&self, handle: Handle) -> NvmlResult<&'static SharedGpuState> {
        static SHARED_STATES: Mutex<BTreeMap<StateKey, &SharedGpuState>> =
            Mutex::new(BTreeMap::new());
        self.get_gpu(handle)?;
        // An instance's state file is replaced when the instance is created again.
        if let Some(MigInstance { instance, .. }) = self.get_mig_instance(handle)? {
            let state_index = instance.get_state_index(handle.gpu_index());
            return Self::open(
                SHARED_STATES.lock().unwrap().entry((
                    self.machine.loads,
                    state_index,
                    instance.uuid,
                )),
                state_index,
            );
        }
        Self::open(
            SHARED_STATES
                .lock()
                .unwrap()
                .entry((self.machine.loads, handle.gpu_index(), None)),
            handle.gpu_index(),
        )
    }

    fn open(
        entry: Entry<StateKey, &'static SharedGpuState>,
        state_index: usize,
    ) -> NvmlResult<&'static SharedGpuState> {
        match entry {
            Entry::Occupied(open) => Ok(open.get()),
            Entry::Vacant(vacant_entry) => {
                let shared_state =
                    SharedGpuState::open(&gpu_sim::get_state_directory(), state_index)
                        .map_err(|_| UNKNOWN)?;
                Ok(vacant_entry.insert(Box::leak(Box::new(shared_state))))
            }
        }
    }
}

/// An output parameter. Only a C caller can construct one.
#[repr(transparent)]
pub struct Output<T>(Option<NonNull<T>>);

impl<T> Output<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_none()
    }

    pub fn set(&self, value: T) -> NvmlResult {
        self.set_all([value])
    }

    /// The caller must have declared a buffer large enough for `values`.
    pub fn set_all(&self, values: impl IntoIterator<Item = T>) -> NvmlResult {
        for (offset, value) in values.into_iter().enumerate() {
            // SAFETY: the NVML API requires the caller to pass writable memory of the stated size.
            unsafe { self.0.ok_or(INVALID_ARGUMENT)?.add(offset).write(value) };
        }
        Ok(())
    }

    /// Reads the `count` elements that the caller initialized.
    pub fn read_inputs(&self, count: usize) -> NvmlResult<Vec<T>> {
        let first = self.0.ok_or(INVALID_ARGUMENT)?;
        // SAFETY: used only for plain structs that the NVML API requires the caller to initialize.
        Ok((0..count)
            .map(|offset| unsafe { first.add(offset).read() })
            .collect())
    }

    /// Reads the leading `u32` that the caller initialized: a count, or a struct's version.
    pub fn read_first_u32(&self) -> NvmlResult<u32> {
        // SAFETY: used only for arguments whose first `u32` the NVML API requires the caller to
        // initialize.
        Ok(unsafe { self.0.ok_or(INVALID_ARGUMENT)?.cast().read() })
    }

    pub fn require_version(&self, version: u32) -> NvmlResult<u32> {
        let expected = size_of::<T>() as u32 | version << 24;
        if self.read_first_u32()? == expected {
            Ok(expected)
        } else {
            Err(ARGUMENT_VERSION_MISMATCH)
        }
    }
}

impl Output<u8> {
    pub fn set_text(&self, text: &str, buffer_size: u32) -> NvmlResult {
        self.0.ok_or(INVALID_ARGUMENT)?;
        if text.len() < buffer_size as usize {
            self.set_all(text.bytes().chain([0]))
        } else {
            Err(INSUFFICIENT_SIZE)
        }
    }
}

#[repr(transparent)]
pub struct InputString(Option<NonNull<c_char>>);

impl InputString {
    pub fn get(&self) -> NvmlResult<&str> {
        // SAFETY: the NVML API requires the caller to pass a NUL-terminated string.
        unsafe { CStr::from_ptr(self.0.ok_or(INVALID_ARGUMENT)?.as_ptr()) }
            .to_str()
            .map_err(|_| INVALID_ARGUMENT)
    }
}
