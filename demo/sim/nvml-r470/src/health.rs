//! The health queries that are polled, and persistence mode.

use gpu_sim::Condition;
use nvml_wrapper_sys::bindings::{nvmlFieldValue_t, nvmlPciInfo_t};

use crate::{mig::update_gpu, session::*};

const UNCORRECTED: u32 = 1;
const RECOVERY_ACTION: u32 = 230;
const MIN_RECOVERY_ACTION_BRANCH: u32 = 565;
const UNSIGNED_INT: u32 = 1;

impl CallContext {
    /// GPUs before Ampere retire pages instead.
    fn remaps_rows(&self, device: Handle) -> NvmlResult<bool> {
        Ok(self.get_gpu(device)?.model().compute_capability.0 >= 8)
    }
}

crate::exports! {
    fn nvmlDeviceValidateInforom(call, device: Handle) {
        if call.get_gpu(device)?.condition == Condition::CorruptInforom {
            Err(CORRUPTED_INFOROM)
        } else {
            Ok(())
        }
    }

    fn nvmlDeviceGetTotalEccErrors(
        call, device: Handle, kind: u32, _counter: u32, count: Output<u64>
    ) {
        let error_count = call.get_gpu(device)?.damage.uncorrectable_errors;
        count.set(if kind == UNCORRECTED { error_count } else { 0 })
    }

    fn nvmlDeviceGetRemappedRows(
        call, device: Handle, corrected: Output<u32>, uncorrected: Output<u32>,
        is_pending: Output<u32>, has_failed: Output<u32>
    ) {
        let gpu = call.get_gpu(device)?;
        if gpu.mig_enabled || !call.remaps_rows(device)? {
            return Err(NOT_SUPPORTED);
        }
        corrected
            .set(0)
            .and(uncorrected.set(gpu.damage.is_remap_pending.into()))?;
        is_pending
            .set(gpu.damage.is_remap_pending.into())
            .and(has_failed.set(gpu.damage.has_remap_failed.into()))
    }

    fn nvmlDeviceGetRetiredPagesPendingStatus(call, device: Handle, is_pending: Output<u32>) {
        if call.remaps_rows(device)? {
            Err(NOT_SUPPORTED)
        } else {
            is_pending.set(call.get_gpu(device)?.damage.is_remap_pending.into())
        }
    }

    fn nvmlDeviceGetFieldValues(
        call, device: Handle, count: i32, fields: Output<nvmlFieldValue_t>
    ) {
        let action = call.machine.get_recovery_action(&call.get_gpu(device)?);
        let fill_field = |mut field: nvmlFieldValue_t| {
            let is_known = field.fieldId == RECOVERY_ACTION
                && call.module.branch() >= MIN_RECOVERY_ACTION_BRANCH;
            field.valueType = UNSIGNED_INT;
            field.value.uiVal = action;
            nvmlFieldValue_t {
                nvmlReturn: if is_known { 0 } else { NOT_SUPPORTED },
                ..field
            }
        };
        fields.set_all(
            fields
                .read_inputs(count as usize)?
                .into_iter()
                .map(fill_field),
        )
    }

    fn nvmlDeviceQueryDrainState(call, pci: Output<nvmlPciInfo_t>, state: Output<u32>) {
        let bus = pci.read_inputs(1)?[0].bus;
        let gpu = call
            .machine
            .gpus
            .iter()
            .find(|gpu| u32::from(gpu.bus) == bus)
            .ok_or(INVALID_ARGUMENT)?;
        state.set((gpu.condition == Condition::Drained).into())
    }

    fn nvmlDeviceGetPersistenceMode(call, device: Handle, mode: Output<u32>) {
        mode.set(call.get_gpu(device)?.is_persistent.into())
    }

    fn nvmlDeviceSetPersistenceMode(call, device: Handle, mode: u32) {
        call.get_gpu(device)?;
        update_gpu(device, |gpu| {
            gpu.is_persistent = mode == 1;
            Ok(())
        })
    }
}
