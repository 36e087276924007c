//! Counts and logs the ops that Ternel computes, and those that fall back to ggml.

use crate::settings::{Use, log_line, settings};
use crate::{Format, VERSION};
use std::ffi::CStr;
use std::fmt::{Display, Write};
use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Why an op falls back to ggml.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FallbackReason {
    HostTooOld,
    UnknownLayout,
    NoTunedIsa,
    Disabled,
    UnimplementedOp,
    UnsupportedForm,
    OtherWeights,
    BlockSize,
    Activations,
    Repacked,
    UnknownOperand,
    Shape,
    Overlap,
    CacheType,
    ShortCache,
    ReferenceRequested,
    OutOfMemory,
    ValidationFailed,
    HostDotIsAsFast,
    HostGemvIsAsFast,
    HostIsFaster,
}

impl FallbackReason {
    fn message(self) -> &'static CStr {
        match self {
            Self::HostTooOld => c"this ggml is too old: it lacks functions that Ternel needs",
            Self::UnknownLayout => c"this ggml has an unknown layout",
            Self::NoTunedIsa => c"there is no tuned ISA for this CPU (TERNEL_ISA=portable forces the portable one)",
            Self::Disabled => c"TERNEL_USE does not list it",
            Self::UnimplementedOp => c"Ternel does not implement this op",
            Self::UnsupportedForm => c"Ternel does not implement this op for these types, shapes or parameters",
            Self::OtherWeights => c"the weights are not ternary, and Ternel has no kernel for their type and shape",
            Self::BlockSize => c"the host's blocks have another size",
            Self::Activations => c"the activations have a type or length that these weights do not take",
            Self::Repacked => c"the host has repacked the weights (--no-repack turns that off)",
            Self::UnknownOperand => c"the op has a source, a hint or a precision that Ternel does not know",
            Self::Shape => c"the operands have an unexpected shape",
            Self::Overlap => c"the output overlaps a source or itself",
            Self::HostIsFaster => c"the host's kernel is faster on this CPU, and no ternary weights are loaded",
            Self::CacheType => c"the cache is not in F16, BF16, F32, Q8_0 or Q4_0, or its heads are longer than 1024",
            Self::ShortCache => c"with fewer than 256 cells the host's own kernel is as fast",
            Self::ReferenceRequested => c"the host asked for its reference implementation",
            Self::OutOfMemory => c"there is too little free memory for Ternel's buffers",
            Self::ValidationFailed => c"the host's result differs from Ternel's, so the op means something else here",
            Self::HostDotIsAsFast => c"the host's own dot product is as fast",
            Self::HostGemvIsAsFast => {
                c"for one token the host's own kernel is about as fast; larger batches are Ternel's"
            }
        }
    }
}

/// A group of ops that are enabled, counted and logged together.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OpCategory {
    Matmul(Format),
    Attention,
    Layers,
}

const FORMAT_COUNT: usize = Format::ALL.len();
const CATEGORY_COUNT: usize = FORMAT_COUNT + 2;

impl OpCategory {
    fn index(self) -> usize {
        match self {
            Self::Matmul(format) => format as usize,
            Self::Attention => FORMAT_COUNT,
            Self::Layers => FORMAT_COUNT + 1,
        }
    }

    pub(super) fn is_enabled(self) -> bool {
        settings().uses(match self {
            Self::Matmul(_) => Use::Matmul,
            Self::Attention => Use::Attention,
            Self::Layers => Use::Layers,
        })
    }

    fn iter_all() -> impl Iterator<Item = Self> {
        Format::ALL.map(Self::Matmul).into_iter().chain([Self::Attention, Self::Layers])
    }
}

impl Display for OpCategory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Matmul(format) => write!(f, "{format} matmuls"),
            Self::Attention => f.write_str("attention"),
            Self::Layers => f.write_str("layer ops"),
        }
    }
}

/// The counts for one run of a graph.
#[derive(Clone, Copy, Default)]
pub(super) struct GraphStats {
    op_counts: [u64; CATEGORY_COUNT],
    /// The computed nodes that stay with the host.
    pub host_op_count: u64,
    /// Those among them that are enabled and of a kind that Ternel supports.
    pub fallback_count: u64,
    pub barrier_count: u64,
    pub is_numa: bool,
    /// A graph without matmuls or attention is not a model, and is not announced.
    pub has_matmuls: bool,
    pub has_ternary_weights: bool,
}

impl GraphStats {
    pub fn count_op(&mut self, category: OpCategory) {
        self.op_counts[category.index()] += 1;
    }

    fn iter_categories(&self) -> impl Iterator<Item = OpCategory> {
        OpCategory::iter_all().filter(|category| self.op_counts[category.index()] > 0)
    }
}

/// Lists the categories that Ternel computes in the graph.
impl Display for GraphStats {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut categories = self.iter_categories();
        match categories.next() {
            Some(first) => write!(f, "{first}")?,
            None => f.write_str("nothing")?,
        }
        categories.try_for_each(|category| write!(f, ", {category}"))?;
        f.write_str(if self.has_ternary_weights { "" } else { "; no ternary weights so far" })
    }
}

static OP_COUNTS: [AtomicU64; CATEGORY_COUNT] = [const { AtomicU64::new(0) }; CATEGORY_COUNT];
static DOT_COUNTS: [AtomicU64; FORMAT_COUNT] = [const { AtomicU64::new(0) }; FORMAT_COUNT];
static GRAPH_COUNT: AtomicU64 = AtomicU64::new(0);
static FALLBACK_COUNT: AtomicU64 = AtomicU64::new(0);
static HOST_OP_COUNT: AtomicU64 = AtomicU64::new(0);
static GRAPH_NANOSECONDS: AtomicU64 = AtomicU64::new(0);
static HOST_NANOSECONDS: AtomicU64 = AtomicU64::new(0);
static NUMA_GRAPH_COUNT: AtomicU64 = AtomicU64::new(0);
static BARRIER_COUNT: AtomicU64 = AtomicU64::new(0);
static REPACKED_TENSOR_COUNT: AtomicU64 = AtomicU64::new(0);
static REPACKED_BYTES: AtomicU64 = AtomicU64::new(0);
static REPACK_MICROSECONDS: AtomicU64 = AtomicU64::new(0);
static LATEST_REASON: AtomicPtr<std::ffi::c_char> = AtomicPtr::new(std::ptr::null_mut());

/// The counts of graphs, matmuls, attention ops, layer ops and fallbacks, and the latest fallback reason.
pub(crate) fn totals() -> ([u64; 5], *const std::ffi::c_char) {
    let [matmuls @ .., attention, layers] = OP_COUNTS.each_ref().map(|count| count.load(Relaxed));
    (
        [GRAPH_COUNT.load(Relaxed), matmuls.iter().sum(), attention, layers, FALLBACK_COUNT.load(Relaxed)],
        LATEST_REASON.load(Relaxed),
    )
}

pub(super) fn count_graph() {
    if GRAPH_COUNT.fetch_add(1, Relaxed) == 0 {
        print_totals_at_exit();
    }
}

/// Adds one run to the totals, and logs its categories unless all of them have been logged.
pub(super) fn record_graph_stats(stats: &GraphStats) {
    static LOGGED_CATEGORIES: AtomicU32 = AtomicU32::new(0);
    let other_counts = [
        (&FALLBACK_COUNT, stats.fallback_count),
        (&HOST_OP_COUNT, stats.host_op_count),
        (&BARRIER_COUNT, stats.barrier_count),
        (&NUMA_GRAPH_COUNT, stats.is_numa.into()),
    ];
    for (total, count) in OP_COUNTS.iter().zip(stats.op_counts).chain(other_counts) {
        total.fetch_add(count, Relaxed);
    }
    let mask = stats.iter_categories().fold(1 << CATEGORY_COUNT, |mask, category| mask | 1 << category.index());
    let is_model = stats.has_matmuls || stats.op_counts[OpCategory::Attention.index()] > 0;
    if is_model && LOGGED_CATEGORIES.fetch_or(mask, Relaxed) & mask != mask {
        log_activity(stats);
    }
}

pub(super) fn add_graph_time(graph_duration: Duration, host_duration: Duration) {
    GRAPH_NANOSECONDS.fetch_add(graph_duration.as_nanos() as u64, Relaxed);
    HOST_NANOSECONDS.fetch_add(host_duration.as_nanos() as u64, Relaxed);
}

pub(super) fn count_repacked_tensor(copy_bytes: usize) {
    REPACKED_TENSOR_COUNT.fetch_add(1, Relaxed);
    REPACKED_BYTES.fetch_add(copy_bytes as u64, Relaxed);
}

pub(super) fn add_repack_time(duration: Duration) {
    REPACK_MICROSECONDS.fetch_add(duration.as_micros() as u64, Relaxed);
}

#[inline]
pub(super) fn count_dot_product(format: Format) {
    let count = &DOT_COUNTS[format as usize];
    // Counting every call makes the threads contend for a cache line, so only `TERNEL_LOG=2` does.
    if (count.load(Relaxed) == 0 || settings().logs_totals()) && count.fetch_add(1, Relaxed) == 0 {
        log_activity(format_args!("{format} dot products"));
    }
}

#[cold]
fn log_activity(op_names: impl Display) {
    if settings().log > 0 {
        log_line(format_args!("version {VERSION}, tier {}, computing {op_names}", settings().isa));
    }
    print_totals_at_exit();
}

/// Hashes formatted text without allocating.
struct TextHasher(DefaultHasher);

impl Write for TextHasher {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.write(text.as_bytes());
        Ok(())
    }
}

/// Records the pair of `op_name` and `reason`, and returns whether it is new. After 256 pairs, none is.
fn mark_as_logged(op_name: impl Display, reason: FallbackReason) -> bool {
    static HASHES: [AtomicU64; 256] = [const { AtomicU64::new(0) }; 256];
    let mut hasher = TextHasher(DefaultHasher::new());
    let _ = write!(hasher, "{op_name} {}", reason as u32);
    let hash = hasher.0.finish() | 1;
    let mut previous_hashes = HASHES.iter().map(|slot| slot.compare_exchange(0, hash, Relaxed, Relaxed));
    previous_hashes.find(|&previous| previous.is_ok() || previous == Err(hash)).is_some_and(|previous| previous.is_ok())
}

/// Logs the first fallback for each pair of `op_name` and `reason`.
pub(super) fn log_fallback(op_name: impl Display, reason: FallbackReason) {
    LATEST_REASON.store(reason.message().as_ptr().cast_mut(), Relaxed);
    if settings().log > 0 && mark_as_logged(&op_name, reason) {
        log_line(format_args!("leaving {op_name} to ggml: {}", reason.message().to_string_lossy()));
        print_totals_at_exit();
    }
}

fn print_totals_at_exit() {
    fn print_total(name: impl Display, count: &AtomicU64) {
        if count.load(Relaxed) > 0 {
            log_line(format_args!("total {name}: {}", count.load(Relaxed)));
        }
    }
    extern "C" fn print_totals() {
        OpCategory::iter_all().for_each(|category| print_total(category, &OP_COUNTS[category.index()]));
        for format in Format::ALL {
            print_total(format_args!("{format} dot products"), &DOT_COUNTS[format as usize]);
        }
        print_total("repacked tensors", &REPACKED_TENSOR_COUNT);
        print_total("repacked bytes", &REPACKED_BYTES);
        print_total("repacking microseconds", &REPACK_MICROSECONDS);
        print_total("graphs with NUMA affinity", &NUMA_GRAPH_COUNT);
        print_total("barriers", &BARRIER_COUNT);
        print_total("host ops", &HOST_OP_COUNT);
        let [graph_time, host_time] = [&GRAPH_NANOSECONDS, &HOST_NANOSECONDS].map(|time| time.load(Relaxed) as f64);
        if graph_time > 0.0 {
            log_line(format_args!("total graph microseconds: {:.0}", graph_time / 1e3));
            log_line(format_args!("total share of time in host ops: {:.2}%", 100.0 * host_time / graph_time));
        }
        log_line(format_args!("total declined: {}", FALLBACK_COUNT.load(Relaxed)));
    }
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if settings().logs_totals() && !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the C library calls `print_totals` at exit, or before this library is unloaded.
        unsafe { libc::atexit(print_totals) };
    }
}
