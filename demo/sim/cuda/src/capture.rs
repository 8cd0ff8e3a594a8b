//! Stream capture, and the calls that invalidate it.

use std::{
    cell::Cell,
    thread::{self, ThreadId},
};

use crate::{
    export::*,
    graphs::Node,
    process::ProcessState,
    streams::{Stream, StreamId},
};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

pub struct Capture {
    nodes: Vec<Node>,
    thread: ThreadId,
    mode: u32,
    pub is_invalidated: bool,
}

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

impl ProcessState {
    /// Adds `node` to the graph if `stream` is being captured. Returns true if so: the work must
    /// not run now.
    pub fn try_capture(&mut self, stream: Stream, node: Node) -> CudaResult<bool> {
        match self.captures.get_mut(&stream) {
            None => Ok(false),
            Some(capture) if capture.is_invalidated => Err(CAPTURE_INVALIDATED),
            Some(capture) => {
                capture.nodes.push(node);
                Ok(true)
            }
        }
    }

    /// Fails, and invalidates the captures, if a capture mode forbids a "potentially unsafe" call.
    pub fn check_not_capturing(&mut self) -> CudaResult {
        let mut result = Ok(());
        for capture in self.captures.values_mut().filter(|_| MODE.get() != RELAXED) {
            let is_own = capture.thread == thread::current().id();
            if is_own && capture.mode != RELAXED || MODE.get() == GLOBAL && capture.mode == GLOBAL {
                capture.is_invalidated = true;
                result = Err(CAPTURE_UNSUPPORTED);
            }
        }
        result
    }
}

exports! {
    cuThreadExchangeStreamCaptureMode @ 10010 => (_, mode: Output<u32>) {
        mode.filter(|mode| **mode <= RELAXED)
            .map(|mode| *mode = MODE.replace(*mode))
            .ok_or(INVALID_VALUE)
    }
    cuStreamBeginCapture_v2 @ 10010 | cuStreamBeginCapture_v2_ptsz @ 10010 =>
    (process, stream: Handle, mode: u32) {
        match process.resolve_stream(stream)? {
            Stream {
                name: StreamId::Legacy,
                ..
            } => Err(CAPTURE_UNSUPPORTED),
            stream if process.captures.contains_key(&stream) => Err(ILLEGAL_STATE),
            stream => {
                let capture = Capture {
                    nodes: Vec::new(),
                    thread: thread::current().id(),
                    mode,
                    is_invalidated: false,
                };
                process.captures.insert(stream, capture);
                Ok(())
            }
        }
    }
    cuStreamEndCapture @ 10000 | cuStreamEndCapture_ptsz @ 10000 =>
    (process, stream: Handle, graph: Output<Handle>) {
        let capture = process
            .captures
            .remove(&process.resolve_stream(stream)?)
            .ok_or(ILLEGAL_STATE)?;
        if capture.is_invalidated {
            Err(CAPTURE_INVALIDATED)
        } else {
            write_output(graph, process.create_graph(capture.nodes)?)
        }
    }
    cuStreamIsCapturing @ 10000 | cuStreamIsCapturing_ptsz @ 10000 =>
    (process, stream: Handle, status: Output<u32>) {
        let capture = process.captures.get(&process.resolve_stream(stream)?);
        write_output(
            status,
            capture.map_or(0, |capture| 1 + u32::from(capture.is_invalidated)),
        )
    }
}
