//! Reads Xids from the kernel log, which includes those that raise no NVML event and those raised
//! while no session was open.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use kerf_nvml::XidEvent;

use super::switch_errors::{SwitchError, SwitchErrors};

/// A read fails if its buffer is smaller than the record.
const MAX_RECORD_BYTES: usize = 8 << 10;
/// The limit per call of `read`, so that a flood of records cannot starve other tasks.
const MAX_RECORDS_PER_READ: usize = 100_000;
/// Priorities from this value up belong to user-space facilities, which can also write to the log.
const MIN_USER_PRIORITY: u32 = 8;

pub struct KernelLog {
    reader: BufReader<File>,
    /// The sequence number of the first unprocessed record.
    pub next_record: u64,
    pub switch_errors: SwitchErrors,
}

impl KernelLog {
    pub fn open(path: &Path, next_record: u64) -> io::Result<Self> {
        let flags = rustix::fs::OFlags::NONBLOCK.bits() as i32;
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        Ok(Self {
            reader: BufReader::with_capacity(MAX_RECORD_BYTES, file),
            next_record,
            switch_errors: SwitchErrors::default(),
        })
    }

    pub fn skip_existing(&mut self) {
        self.read();
        self.switch_errors = SwitchErrors::default();
    }

    pub fn read(&mut self) -> Vec<XidEvent> {
        let mut events = Vec::new();
        let mut line = Vec::new();
        for _ in 0..MAX_RECORDS_PER_READ {
            line.clear();
            match self.reader.read_until(b'\n', &mut line) {
                Ok(1..) => {}
                // The kernel has overwritten unread records.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
                _ => break,
            }
            let text = String::from_utf8_lossy(&line);
            let Some(record) =
                parse_record(&text).filter(|record| record.number >= self.next_record)
            else {
                continue;
            };
            if let Some(event) = parse_xid(record.message) {
                events.push(event);
            } else if let Some(error) = SwitchError::parse(record.message) {
                self.switch_errors.insert(error);
            } else {
                continue;
            }
            self.next_record = record.number.saturating_add(1);
        }
        events
    }
}

struct LogRecord<'a> {
    number: u64,
    message: &'a str,
}

/// `4,1702,88123,-;message`. Returns `None` for a record that the kernel did not write.
fn parse_record(line: &str) -> Option<LogRecord<'_>> {
    let (header, message) = line.split_once(';')?;
    let mut fields = header.split(',');
    fields
        .next()?
        .parse()
        .ok()
        .filter(|priority: &u32| *priority < MIN_USER_PRIORITY)?;
    Some(LogRecord {
        number: fields.next()?.parse().ok()?,
        message,
    })
}

/// `NVRM: Xid (PCI:0000:01:00 GPU-I:05): 94, pid=7194, name=python, Contained: ...`
fn parse_xid(message: &str) -> Option<XidEvent> {
    let (location, rest) = message.strip_prefix("NVRM: Xid (")?.split_once("): ")?;
    let mut location = location.split(' ');
    let mut fields = rest.split(',').map(str::trim);
    let slot = location
        .next()?
        .trim_start_matches("PCI:")
        .trim_end_matches(".0");
    Some(XidEvent {
        address: format!("{slot}.0").parse().ok()?,
        instance: location.find_map(|word| word.strip_prefix("GPU-I:")?.parse().ok()),
        xid: fields.next()?.parse().ok()?,
        pid: fields
            .next()
            .and_then(|field| field.strip_prefix("pid=")?.parse().ok()),
    })
}

#[cfg(test)]
mod tests {
    use kerf_fixtures::fuzz;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn parse_line(line: &str) -> Option<XidEvent> {
        parse_xid(parse_record(line)?.message)
    }

    #[test]
    fn all_xid_line_formats_are_parsed() {
        let build_event = |xid, instance, pid| {
            Some(XidEvent {
                address: "0000:3b:00.0".parse().unwrap(),
                xid,
                instance,
                pid,
            })
        };
        assert_eq!(
            parse_line(
                "4,1,2,-;NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, gone\n"
            ),
            build_event(79, None, None)
        );
        assert_eq!(
            parse_line(
                "4,1,2,-,caller=T9;NVRM: Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 94, pid=71, name=a"
            ),
            build_event(94, Some(5), Some(71))
        );
        assert_eq!(
            parse_line("4,1,2,-;NVRM: Xid (0000:3b:00): 14, Channel 1"),
            build_event(14, None, None)
        );
    }

    #[test]
    fn user_space_cannot_forge_an_xid() {
        assert_eq!(
            parse_line("12,1,2,-;NVRM: Xid (PCI:0000:3b:00): 79, written to /dev/kmsg"),
            None
        );
        assert_eq!(
            parse_line("6,1,2,-;audit: comm=;NVRM: Xid (PCI:0000:3b:00): 79, x"),
            None
        );
        assert_eq!(
            parse_line("4,1,2,-;NVRM: Xid (PCI:0000:3b:00): 13, pid=1, name=): 79, pid=2,")
                .unwrap()
                .xid,
            13
        );
    }

    #[test]
    fn records_before_next_record_are_skipped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let record = |number| {
            format!("4,{number},0,-;NVRM: Xid (PCI:0000:3b:00): {number}, x\n SUBSYSTEM=pci\n")
        };
        fs_err::write(&file, [7, 8, 9].map(record).concat()).unwrap();
        let mut log = KernelLog::open(file.path(), 8).unwrap();
        assert_eq!(
            Vec::from_iter(log.read().iter().map(|event| event.xid)),
            [8, 9]
        );
        assert_eq!((log.read(), log.next_record), (vec![], 10));
    }

    #[test]
    fn each_fatal_switch_error_from_the_kernel_is_reported_once() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let records = [
            (3, "22013, Non-fatal, Link 44 Minion Link DLREQ interrupt"),
            (3, "20034, Fatal, Link 30 LTSSM Fault Up"),
            (
                3,
                "20034, Severity 1 Engine instance 30 Sub-engine instance 00",
            ),
            (3, "20034, Fatal, Link 31 LTSSM Fault Up"),
            (11, "24007, Fatal, written by a program"),
        ];
        let lines = records
            .iter()
            .enumerate()
            .map(|(number, (priority, text))| {
                format!(
                    "{priority},{number},0,-;nvidia-nvswitch3: SXid (PCI:0000:04:00.0): {text}\n"
                )
            });
        fs_err::write(&file, String::from_iter(lines)).unwrap();
        let mut log = KernelLog::open(file.path(), 0).unwrap();
        assert_eq!(log.read(), []);
        let [error] = &log.switch_errors.take_new()[..] else {
            panic!("expected one error")
        };
        assert!(
            error
                .to_string()
                .starts_with("the NVSwitch at 0000:04:00.0 reported fatal SXid 20034")
        );
    }

    #[test]
    fn fuzzed_line_does_not_affect_the_next() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let valid = "4,1,2,-;NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, pid=71, name=a";
        fuzz::cases(|random| {
            // The kernel itself writes the header.
            let (header, message) = valid.split_at(8);
            let line = [header.as_bytes(), &fuzz::bytes(random, message.as_bytes())].concat();
            fs_err::write(
                &file,
                [
                    &line[..],
                    b"\n4,9,2,-;NVRM: Xid (PCI:0000:3b:00): 79, gone\n",
                ]
                .concat(),
            )
            .unwrap();
            assert_eq!(
                KernelLog::open(file.path(), 0)
                    .unwrap()
                    .read()
                    .last()
                    .unwrap()
                    .xid,
                79
            );
        });
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn trailing_text_does_not_change_address_or_xid(tail in ".*") {
            let XidEvent { address, xid, .. } = parse_line(&format!("4,1,2,-;NVRM: Xid (PCI:0000:3b:00): 31,{tail}")).unwrap();
            prop_assert_eq!((address.as_str(), xid), ("0000:3b:00.0", 31));
        }
    }
}
