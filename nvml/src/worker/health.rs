//! Polls the health of GPUs, and waits for their Xid events.

use std::{
    mem::zeroed,
    path::Path,
    sync::{
        PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use kerf_api::{PciAddress, health::FaultCode};
use nvml_wrapper::{
    Device, EventSet, Nvml,
    bitmasks::event::EventTypes,
    enum_wrappers::device::{EccCounter, MemoryError},
    enums::device::SampleValue,
    error::{NvmlError, nvml_sym, nvml_try},
    structs::device::FieldId,
};
use nvml_wrapper_sys::bindings::{nvmlEventData_t, nvmlPciInfo_t};

use super::{CallSlot, CallTracer, StartedCall, fabric, telemetry::read_telemetry};
use crate::protocol::{DetectedFault, WorkerMessage, XidEvent};

const RECOVERY_ACTION: FieldId = FieldId(230);
/// How often the calls in flight are reported.
const CALL_SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
const NO_INSTANCE: u32 = u32::MAX;
/// Validating the infoROM is slow, so it takes at most 1/100 of the wall time.
const INFOROM_DUTY_CYCLE_DIVISOR: u32 = 100;

/// Polls each GPU once, or at every `interval` for as long as the GPU is readable.
pub fn watch_health(
    library: &Path,
    addresses: &[PciAddress],
    interval: Option<Duration>,
) -> anyhow::Result<()> {
    let nvml = &CallTracer::Streaming(None).initialise(library)?;
    let calls = Vec::from_iter(addresses.iter().map(|_| CallSlot::default()));
    let (running_sender, running_receiver) = mpsc::channel::<!>();
    thread::scope(|scope| {
        for (address, call) in addresses.iter().zip(&calls) {
            let mut checker = GpuChecker {
                address,
                call,
                next_inforom_check: Instant::now(),
                is_inforom_corrupt: false,
            };
            let running_sender = running_sender.clone();
            scope.spawn(move || {
                if let Err(fault) = checker.run_polls(nvml, interval) {
                    checker.send_result(vec![fault], true);
                }
                drop(running_sender);
            });
        }
        drop(running_sender);
        while running_receiver.recv_timeout(CALL_SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout)
        {
            for (address, call) in addresses.iter().zip(&calls) {
                // Sent under the lock, so that this message cannot follow the poll's result.
                if let Some(StartedCall { name, start_time }) =
                    &*call.lock().unwrap_or_else(PoisonError::into_inner)
                {
                    WorkerMessage::CallInFlight {
                        address: Some(address.clone()),
                        name: name.to_string(),
                        elapsed: start_time.elapsed(),
                    }
                    .send();
                }
            }
        }
    });
    Ok(())
}

/// The error is a fault that prevents any further check of the GPU.
type CheckResult<T> = Result<T, DetectedFault>;

struct GpuChecker<'a> {
    address: &'a PciAddress,
    call: &'a CallSlot,
    next_inforom_check: Instant,
    is_inforom_corrupt: bool,
}

impl GpuChecker<'_> {
    fn run_polls(&mut self, nvml: &Nvml, interval: Option<Duration>) -> CheckResult<()> {
        self.check_drain(nvml)?;
        let device = self.call_required("nvmlDeviceGetHandleByPciBusId", || {
            nvml.device_by_pci_bus_id(self.address.as_str())
        })?;
        // Subscribe before the first poll, so that no event between the two is missed.
        let events = if interval.is_some() {
            self.subscribe(&device)?
        } else {
            None
        };
        loop {
            let faults = self.detect_faults(&device)?;
            let telemetry =
                read_telemetry(&CallTracer::Sampled(self.call), &device, interval.is_some());
            WorkerMessage::Telemetry {
                address: self.address.clone(),
                telemetry,
            }
            .send();
            self.send_result(faults, interval.is_none());
            let Some(interval) = interval else {
                return Ok(());
            };
            let deadline = Instant::now() + interval;
            while let Some(remaining) = deadline.checked_duration_since(Instant::now()) {
                match events
                    .as_ref()
                    .map(|events| wait_for_event(nvml, events, remaining))
                {
                    Some(Ok(event)) if event.eventType == EventTypes::CRITICAL_XID_ERROR.bits() => {
                        let instance = Some(event.gpuInstanceId).filter(|id| *id != NO_INSTANCE);
                        if let Some(address) = self.find_event_source(&event, &device) {
                            WorkerMessage::Xid(XidEvent {
                                address,
                                xid: event.eventData as u32,
                                instance,
                                pid: None,
                            })
                            .send();
                        }
                    }
                    Some(Ok(_)) => break,
                    Some(Err(NvmlError::Timeout)) => {}
                    _ => thread::sleep(remaining),
                }
            }
            self.check_drain(nvml)?;
        }
    }

    /// Returns the address of the GPU that raised `event`. NVIDIA's mock NVML delivers any GPU's
    /// event to any event set, so it need not be `device`. Returns `None` if the other GPU does not
    /// respond, which its own poll reports.
    fn find_event_source(&self, event: &nvmlEventData_t, device: &Device) -> Option<PciAddress> {
        // SAFETY: the handle is only compared.
        if event.device.is_null() || event.device == unsafe { device.handle() } {
            return Some(self.address.clone());
        }
        // SAFETY: NVML returned the handle in this session.
        let pci = unsafe { Device::new(event.device, device.nvml()) }
            .pci_info()
            .ok()?;
        format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)
            .parse()
            .ok()
    }

    fn send_result(&self, faults: Vec<DetectedFault>, is_final: bool) {
        self.call
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        WorkerMessage::PollResult {
            address: self.address.clone(),
            faults,
            is_final,
        }
        .send();
    }

    fn call_required<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T, NvmlError>,
    ) -> CheckResult<T> {
        CallTracer::Sampled(self.call).record_call(name);
        call().map_err(|error| {
            let fault_code = match error {
                NvmlError::GpuLost => FaultCode::OFF_BUS,
                NvmlError::ResetRequired => FaultCode::RESET_NEEDED,
                _ => FaultCode::UNREADABLE,
            };
            DetectedFault {
                fault_code,
                detail: format!("{name} failed: {error}"),
            }
        })
    }

    /// Returns `None` on a generic error, because GPUs and drivers report an unsupported call with
    /// many different codes.
    fn call_optional<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T, NvmlError>,
    ) -> CheckResult<Option<T>> {
        match self.call_required(name, call) {
            Err(fault) if fault.fault_code == FaultCode::UNREADABLE => Ok(None),
            other => other.map(Some),
        }
    }

    fn check_drain(&self, nvml: &Nvml) -> CheckResult<()> {
        let is_drained = self.call_optional("nvmlDeviceQueryDrainState", || {
            is_drained(nvml, self.address)
        })?;
        if is_drained == Some(true) {
            Err(FaultCode::DRAINED.into())
        } else {
            Ok(())
        }
    }

    fn subscribe<'a>(&self, device: &Device<'a>) -> CheckResult<Option<EventSet<'a>>> {
        self.call_optional("nvmlDeviceRegisterEvents", || {
            // Registering an unsupported event type would fail the whole call.
            let requested_types = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
            let event_types = device.supported_event_types()? & requested_types;
            let set = device.nvml().create_event_set()?;
            device
                .register_events(event_types, set)
                .map_err(|failure| failure.error)
        })
    }

    fn detect_faults(&mut self, device: &Device) -> CheckResult<Vec<DetectedFault>> {
        self.call_required("nvmlDeviceGetUUID", || device.uuid())?;
        let action =
            self.call_optional("nvmlDeviceGetFieldValues", || read_recovery_action(device))?;
        let is_partitioned = self
            .call_optional("nvmlDeviceGetMigMode", || device.mig_mode())?
            .is_some_and(|mode| mode.current != 0);
        let errors = self.call_optional("nvmlDeviceGetTotalEccErrors", || {
            device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)
        })?;
        let remapping = self
            .call_optional("nvmlDeviceGetRemappedRows", || read_row_remapping(device))?
            .unwrap_or_default();
        let is_retiring = self.call_optional("nvmlDeviceGetRetiredPagesPendingStatus", || {
            device.are_pages_pending_retired()
        })?;
        let start_time = Instant::now();
        if start_time >= self.next_inforom_check {
            let is_corrupt = self.call_optional("nvmlDeviceValidateInforom", || {
                match device.validate_info_rom() {
                    Err(NvmlError::CorruptedInfoROM) => Ok(true),
                    other => other.map(|()| false),
                }
            })?;
            let interval =
                (start_time.elapsed() * INFOROM_DUTY_CYCLE_DIVISOR).min(Duration::from_secs(600));
            self.next_inforom_check = start_time + interval;
            self.is_inforom_corrupt = is_corrupt == Some(true);
        }
        let fabric_fault = self.call_optional("nvmlDeviceGetGpuFabricInfo", || {
            fabric::find_fault(&CallTracer::Sampled(self.call), device)
        })?;
        let faults = [
            (matches!(action, Some(1 | 3)), FaultCode::RESET_NEEDED),
            (matches!(action, Some(2 | 7)), FaultCode::REBOOT_NEEDED),
            (action == Some(6), FaultCode::BUS_RESET),
            (action == Some(4), FaultCode::RESET_ADVISED),
            (action == Some(5), FaultCode::IMEX),
            // The error count does not identify the GPU instance. The accompanying Xid does.
            (errors > Some(0) && !is_partitioned, FaultCode::ECC),
            (
                remapping.is_pending || is_retiring == Some(true),
                FaultCode::REMAP_PENDING,
            ),
            (remapping.has_failed, FaultCode::REMAP_FAILED),
            (self.is_inforom_corrupt, FaultCode::INFOROM),
        ];
        Ok(faults
            .into_iter()
            .filter(|(is_detected, _)| *is_detected)
            .map(|(_, fault_code)| fault_code.into())
            .chain(fabric_fault.flatten().map(|detail| DetectedFault {
                fault_code: FaultCode::FABRIC,
                detail,
            }))
            .collect())
    }
}

fn read_recovery_action(device: &Device) -> Result<u64, NvmlError> {
    match device
        .field_values_for(&[RECOVERY_ACTION])?
        .pop()
        .ok_or(NvmlError::NotSupported)??
        .value?
    {
        SampleValue::U32(action) => Ok(action.into()),
        SampleValue::U64(action) => Ok(action),
        _ => Err(NvmlError::NotSupported),
    }
}

#[derive(Default)]
struct RowRemapping {
    is_pending: bool,
    has_failed: bool,
}

fn read_row_remapping(device: &Device) -> Result<RowRemapping, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let mut is_pending = 0;
    let mut has_failed = 0;
    // SAFETY: the handle is live for as long as `device`, and each pointer is to one number.
    nvml_try(unsafe {
        call(
            device.handle(),
            &mut 0,
            &mut 0,
            &mut is_pending,
            &mut has_failed,
        )
    })?;
    Ok(RowRemapping {
        is_pending: is_pending != 0,
        has_failed: has_failed != 0,
    })
}

/// A drained GPU has no handle, so it is named by its address.
fn is_drained(nvml: &Nvml, address: &PciAddress) -> Result<bool, NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlDeviceQueryDrainState.as_ref())?;
    let mut parts = address
        .as_str()
        .split([':', '.'])
        .map(|component| u32::from_str_radix(component, 16).unwrap_or_default());
    let [domain, bus, device] = [(); 3].map(|()| parts.next().unwrap_or_default());
    // SAFETY: the struct is numbers and text, for which zeros are valid.
    let mut pci = nvmlPciInfo_t {
        domain,
        bus,
        device,
        ..unsafe { zeroed() }
    };
    let mut state = 0;
    pci.busId
        .iter_mut()
        .zip(address.as_str().bytes())
        .for_each(|(target, byte)| *target = byte as _);
    // SAFETY: both pointers are to locals of the types that nvml.h asks for.
    nvml_try(unsafe { call(&mut pci, &mut state) })?;
    Ok(state != 0)
}

/// Calls NVML directly, because nvml-wrapper omits the GPU instance ID.
fn wait_for_event(
    nvml: &Nvml,
    events: &EventSet,
    timeout: Duration,
) -> Result<nvmlEventData_t, NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    // SAFETY: the set is live, and the struct is numbers and a raw pointer, which the call fills.
    unsafe {
        let mut event = zeroed();
        nvml_try(call(
            events.handle(),
            &mut event,
            timeout.as_millis() as u32 + 1,
        ))
        .map(|()| event)
    }
}
