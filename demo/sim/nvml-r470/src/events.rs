//! Xid events. An event set receives only the Xids raised after the GPU was registered with it.

use std::{
    collections::BTreeMap,
    sync::Mutex,
    thread::sleep,
    time::{Duration, Instant},
};

use gpu_sim::Machine;

use crate::{mig_lookup::COMPUTE_INSTANCE_ID, session::*};

const XID_EVENT_TYPE: u64 = 0x8;
/// Xids, and single- and double-bit ECC errors.
const SUPPORTED_EVENT_TYPES: u64 = XID_EVENT_TYPE | 0x1 | 0x2;
/// A GSP timeout reaches only the kernel log.
const LOG_ONLY_XID: u32 = 119;

/// For each event set, the index of the next Xid to deliver from each registered GPU.
static EVENT_SETS: Mutex<BTreeMap<usize, BTreeMap<usize, usize>>> = Mutex::new(BTreeMap::new());

#[repr(C)]
struct Event {
    device: Handle,
    event_type: u64,
    data: u64,
    instances: [u32; 2],
}

crate::exports! {
    fn nvmlEventSetCreate(_, set: Output<usize>) {
        let mut sets = EVENT_SETS.lock().unwrap();
        let id = sets.keys().last().map_or(1, |last| last + 1);
        set.set(id).map(|()| drop(sets.insert(id, BTreeMap::new())))
    }

    fn nvmlEventSetFree(_, set: usize) {
        EVENT_SETS.lock().unwrap().remove(&set).map(drop).ok_or(INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetSupportedEventTypes(call, device: Handle, event_types: Output<u64>) {
        call.get_gpu(device).and_then(|_| event_types.set(SUPPORTED_EVENT_TYPES))
    }

    fn nvmlDeviceRegisterEvents(call, device: Handle, event_types: u64, set: usize) {
        let gpu = call.get_gpu(device)?;
        if event_types & !SUPPORTED_EVENT_TYPES != 0 {
            return Err(NOT_SUPPORTED);
        }
        let mut sets = EVENT_SETS.lock().unwrap();
        let registered = sets.get_mut(&set).ok_or(INVALID_ARGUMENT)?;
        registered.extend(
            (event_types & XID_EVENT_TYPE != 0).then_some((device.gpu_index(), gpu.xids.len())),
        );
        Ok(())
    }

    fn nvmlEventSetWait_v2(_, set: usize, event: Output<Event>, milliseconds: u32) {
        let deadline = Instant::now() + Duration::from_millis(milliseconds.into());
        loop {
            match take_next_event(set)? {
                Some(next_event) => return event.set(next_event),
                None if Instant::now() >= deadline => return Err(TIMEOUT),
                None => sleep(Duration::from_millis(50)),
            }
        }
    }
}

fn take_next_event(set: usize) -> NvmlResult<Option<Event>> {
    let machine = Machine::read().map_err(|_| UNKNOWN)?;
    for (gpu_index, next_xid_index) in EVENT_SETS
        .lock()
        .unwrap()
        .get_mut(&set)
        .ok_or(INVALID_ARGUMENT)?
    {
        while let Some(&xid) = machine
            .gpus
            .get(*gpu_index)
            .and_then(|gpu| gpu.xids.get(*next_xid_index))
        {
            *next_xid_index += 1;
            if xid.number != LOG_ONLY_XID {
                return Ok(Some(Event {
                    device: Handle::from_gpu_index(*gpu_index),
                    event_type: XID_EVENT_TYPE,
                    data: xid.number.into(),
                    instances: xid
                        .instance
                        .map_or([u32::MAX; 2], |id| [id, COMPUTE_INSTANCE_ID]),
                }));
            }
        }
    }
    Ok(None)
}
