//! Streams and events.

use std::thread::{self, ThreadId};

use gpu_sim::shared_state::{MAX_PENDING_TIMESTAMPS, Progress};

use crate::{export::*, graphs::Node, process::ProcessState};

/// A launch blocks while this many are queued.
const QUEUE_DEPTH: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stream {
    pub context: Handle,
    pub device: usize,
    pub name: StreamId,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum StreamId {
    Legacy,
    PerThread(ThreadId),
    Created(Handle),
}

pub struct Event {
    pub context: Handle,
    state: EventState,
}

#[derive(Clone, Copy, PartialEq)]
enum EventState {
    New,
    Captured,
    /// Holds the index of its timestamp.
    Queued(u64),
    /// Holds the Unix time of completion, in nanoseconds.
    Completed(u64),
}

impl ProcessState {
    pub fn resolve_stream(&self, handle: Handle) -> CudaResult<Stream> {
        let name = match (handle, self.is_per_thread) {
            (0, false) | (1, _) => StreamId::Legacy,
            (0, true) | (2, _) => StreamId::PerThread(thread::current().id()),
            _ => StreamId::Created(handle),
        };
        let context = match name {
            StreamId::Created(handle) => *self.streams.get(&handle).ok_or(INVALID_HANDLE)?,
            _ => self.get_current_context()?.handle,
        };
        Ok(Stream {
            context,
            device: self.contexts[&context].device,
            name,
        })
    }

    pub fn submit(&mut self, device: usize, nanoseconds: u64) -> CudaResult {
        let queue = &mut self.devices[device];
        let end = queue.get_process_slot()?.submit(nanoseconds);
        queue.launch_end_offsets.push_back(end);
        if queue.launch_end_offsets.len() > QUEUE_DEPTH {
            self.pending_wait = Some((device, queue.launch_end_offsets[QUEUE_DEPTH / 8]));
        }
        Ok(())
    }

    /// Retires the completed launches and events of `device`, and returns its work offset.
    pub fn poll_progress(&mut self, device: usize) -> u64 {
        let queue = &mut self.devices[device];
        let first_index = queue.timestamps_read;
        let Ok(Progress {
            work_offset,
            timestamps,
        }) = queue
            .get_process_slot()
            .map(|process_slot| process_slot.get_progress(first_index))
        else {
            return u64::MAX;
        };
        queue.launch_end_offsets.drain(
            ..queue
                .launch_end_offsets
                .partition_point(|end| *end <= work_offset),
        );
        queue.timestamps_read += timestamps.len() as u64;
        for (timestamp_index, ((event, _), timestamp_ns)) in (first_index..).zip(
            queue
                .pending_events
                .drain(..timestamps.len())
                .zip(timestamps),
        ) {
            if let Some(event) = self
                .events
                .get_mut(&event)
                .filter(|event| event.state == EventState::Queued(timestamp_index))
            {
                event.state = EventState::Completed(timestamp_ns);
            }
        }
        work_offset
    }

    fn synchronize(&mut self, device: usize) -> CudaResult {
        self.check_not_capturing()?;
        self.pending_wait = self.devices[device]
            .launch_end_offsets
            .back()
            .map(|end| (device, *end));
        self.synchronize_pools()
    }

    fn get_event_device(&self, event: Handle) -> CudaResult<usize> {
        Ok(self.contexts[&self.events.get(&event).ok_or(INVALID_HANDLE)?.context].device)
    }

    fn poll_event(&mut self, event: Handle) -> CudaResult<EventState> {
        self.poll_progress(self.get_event_device(event)?);
        match self.events[&event].state {
            EventState::Captured => {
                self.captures
                    .values_mut()
                    .for_each(|capture| capture.is_invalidated = true);
                Err(CAPTURED_EVENT)
            }
            state => Ok(state),
        }
    }

    fn get_event_time(&mut self, event: Handle) -> CudaResult<u64> {
        match self.poll_event(event)? {
            EventState::Completed(timestamp_ns) => Ok(timestamp_ns),
            EventState::Queued(_) => Err(NOT_READY),
            EventState::New | EventState::Captured => Err(INVALID_HANDLE),
        }
    }

    fn record_event(&mut self, event: Handle, stream: Stream) -> CudaResult<EventState> {
        if self.try_capture(stream, Node::EventRecord)? {
            return Ok(EventState::Captured);
        }
        let queue = &mut self.devices[stream.device];
        let timestamp_index = queue.get_process_slot()?.record_timestamp();
        queue.pending_events.push_back((
            event,
            queue.launch_end_offsets.back().copied().unwrap_or_default(),
        ));
        if queue.pending_events.len() as u64 > MAX_PENDING_TIMESTAMPS / 2 {
            self.pending_wait = Some((stream.device, queue.pending_events[0].1));
        }
        Ok(EventState::Queued(timestamp_index))
    }
}

exports! {
    cuStreamCreate @ 2000 => (process, stream: Output<Handle>, _flags: u32) {
        let context = process.get_current_context()?.handle;
        let handle = process.allocate_handle();
        process.streams.insert(handle, context);
        write_output(stream, handle)
    }
    cuStreamDestroy_v2 @ 4000 => (process, stream: Handle) {
        process
            .streams
            .remove(&stream)
            .map(drop)
            .ok_or(INVALID_HANDLE)
    }
    cuStreamGetCtx @ 9020 | cuStreamGetCtx_ptsz @ 9020 =>
    (process, stream: Handle, context: Output<Handle>) {
        write_output(context, process.resolve_stream(stream)?.context)
    }
    cuStreamSynchronize @ 2000 | cuStreamSynchronize_ptsz @ 7000 => (process, stream: Handle) {
        process.synchronize(process.resolve_stream(stream)?.device)
    }
    cuCtxSynchronize @ 2000 => (process) {
        process.synchronize(process.get_current_context()?.device)
    }

    cuEventCreate @ 2000 => (process, event: Output<Handle>, _flags: u32) {
        let context = process.get_current_context()?.handle;
        let handle = process.allocate_handle();
        process.events.insert(handle, Event { context, state: EventState::New });
        write_output(event, handle)
    }
    cuEventDestroy_v2 @ 4000 => (process, event: Handle) {
        process
            .events
            .remove(&event)
            .map(drop)
            .ok_or(INVALID_HANDLE)
    }
    cuEventRecord @ 2000 | cuEventRecord_ptsz @ 7000 => (process, event: Handle, stream: Handle) {
        let stream = process.resolve_stream(stream)?;
        process
            .events
            .get(&event)
            .filter(|event| event.context == stream.context)
            .ok_or(INVALID_HANDLE)?;
        let state = process.record_event(event, stream)?;
        process.events.insert(
            event,
            Event {
                context: stream.context,
                state,
            },
        );
        Ok(())
    }
    cuEventQuery @ 2000 => (process, event: Handle) {
        process.check_not_capturing()?;
        if matches!(process.poll_event(event)?, EventState::Queued(_)) {
            Err(NOT_READY)
        } else {
            Ok(())
        }
    }
    cuEventSynchronize @ 2000 => (process, event: Handle) {
        process.check_not_capturing()?;
        if let EventState::Queued(timestamp_index) = process.poll_event(event)? {
            let device = process.get_event_device(event)?;
            let queue = &process.devices[device];
            process.pending_wait = Some((
                device,
                queue.pending_events[(timestamp_index - queue.timestamps_read) as usize].1,
            ));
        }
        Ok(())
    }
    cuEventElapsedTime @ 2000 | cuEventElapsedTime_v2 @ 12080 =>
    (process, milliseconds: Output<f32>, start: Handle, end: Handle) {
        write_output(
            milliseconds,
            (process.get_event_time(end)? as i64 - process.get_event_time(start)? as i64) as f32
                / 1e6,
        )
    }
}
