//! The GPU models that can be simulated. Reserved memory varies with the driver version; these
//! values are typical.

pub struct Model {
    /// As written in `--gpus`.
    pub key: &'static str,
    pub name: &'static str,
    pub pci_device: u32,
    pub total_mib: u64,
    pub reserved_mib: u64,
    pub compute_capability: (i32, i32),
    pub multiprocessors: i32,
    /// An `nvmlDeviceArchitecture_t`.
    pub architecture: u32,
}

impl Model {
    /// Whether the GPU has no memory of its own, and uses the host's.
    pub fn has_unified_memory(&self) -> bool {
        self.total_mib == 0
    }

    pub fn usable_bytes(&self) -> u64 {
        if self.has_unified_memory() {
            return read_system_memory().unwrap_or_default();
        }
        (self.total_mib - self.reserved_mib) << 20
    }

    pub fn threads_per_multiprocessor(&self) -> i32 {
        match self.compute_capability {
            (7, 5) => 1024,
            (8, 6..) | (12, _) => 1536,
            _ => 2048,
        }
    }

    /// Driver 470 predates Ada and Hopper.
    pub fn supports_r470(&self) -> bool {
        self.architecture <= AMPERE
    }
}

fn read_system_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let mut words = text
        .split_whitespace()
        .skip_while(|word| *word != "MemTotal:");
    Some(words.nth(1)?.parse::<u64>().ok()? << 10)
}

const VOLTA: u32 = 5;
const TURING: u32 = 6;
const AMPERE: u32 = 7;
const ADA: u32 = 8;
const HOPPER: u32 = 9;
const BLACKWELL: u32 = 10;

macro_rules! models {
    ($($key:literal $name:literal $pci:literal $total:literal $reserved:literal $cc:tt $sms:literal $arch:ident)*) => {
        pub const MODELS: &[Model] = &[$(Model {
            key: $key,
            name: $name,
            pci_device: $pci,
            total_mib: $total,
            reserved_mib: $reserved,
            compute_capability: $cc,
            multiprocessors: $sms,
            architecture: $arch,
        }),*];
    };
}

models! {
//  key         name                    PCI    MiB    reserve capability SMs architecture
    "v100"      "Tesla V100-SXM2-16GB"  0x1db1 16384  224     (7, 0)     80  VOLTA
    "t4"        "Tesla T4"              0x1eb8 15360  447     (7, 5)     40  TURING
    "l4"        "NVIDIA L4"             0x27b8 23034  469     (8, 9)     58  ADA
    "a30"       "NVIDIA A30"            0x20b7 24576  411     (8, 0)     56  AMPERE
    "a100-40gb" "NVIDIA A100-SXM4-40GB" 0x20b0 40960  519     (8, 0)     108 AMPERE
    "a100-80gb" "NVIDIA A100-SXM4-80GB" 0x20b2 81920  767     (8, 0)     108 AMPERE
    "h100"      "NVIDIA H100 80GB HBM3" 0x2330 81559  480     (9, 0)     132 HOPPER
    "h200"      "NVIDIA H200"           0x2335 143771 616     (9, 0)     132 HOPPER
    "b200"      "NVIDIA B200"           0x2901 183359 728     (10, 0)    148 BLACKWELL
    "rtx-pro"   "NVIDIA RTX PRO 6000"   0x2bb5 97887  637     (12, 0)    188 BLACKWELL
    "gb10"      "NVIDIA GB10"           0x2e12 0      0       (12, 1)    48  BLACKWELL
}
