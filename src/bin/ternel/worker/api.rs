//! Runs matmul cases through Ternel's own Rust or C API, on threads of its own.

use super::case::{Case, Work};
use super::pool::{Batch, Buffer, Pool};
use super::runner::Runner;
use anyhow::{Context, Result, bail};
use libloading::Library;
use std::ffi::c_void;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use ternel::capi::matmul::{ternel_matmul, ternel_operands};
use ternel::testing::workload::Matrix;
use ternel::{Engine, Format, Job, Matmul, Shape};

struct CFunctions {
    prepare: unsafe extern "C" fn(&ternel_matmul, usize, *const f32, usize, usize, *mut c_void, usize) -> u32,
    compute: unsafe extern "C" fn(&ternel_matmul, &ternel_operands, usize, *mut c_void, usize) -> u32,
    _library: Library,
}

/// The default value uses the Rust API.
#[derive(Default)]
pub struct ApiRunner {
    c_functions: Option<CFunctions>,
    case: Option<Case>,
    pool: Pool,
    batches: Vec<Batch>,
    batch_index: usize,
    packed_activations: Buffer,
    /// One buffer for each thread.
    scratch: Vec<Buffer>,
}

/// Spins, as ggml's barrier does: sleeping would cost more than a small matmul.
struct SpinBarrier {
    thread_count: usize,
    arrival_count: AtomicUsize,
}

impl SpinBarrier {
    fn wait(&self) {
        let generation = self.arrival_count.fetch_add(1, Ordering::AcqRel) / self.thread_count;
        let release_count = (generation + 1) * self.thread_count;
        for spin_count in (0u64..).take_while(|_| self.arrival_count.load(Ordering::Acquire) < release_count) {
            if spin_count < 4096 { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }
}

/// Returns a function that moves its calling thread off the current CPU. A new thread often starts on its parent's
/// CPU, and the scheduler would migrate it only after a whole batch.
#[cfg(target_os = "linux")]
fn create_migration_callback() -> impl Fn() + Copy {
    use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
    let parent_cpu = sched_getcpu();
    // On failure the thread merely stays where it is.
    move || {
        _ = sched_getaffinity(None).map(|mut cpu_set| (cpu_set.unset(parent_cpu), sched_setaffinity(None, &cpu_set)))
    }
}

#[cfg(not(target_os = "linux"))]
fn create_migration_callback() -> impl Fn() + Copy {
    || {}
}

/// Plans the matmul of one expert. Returns it with the number of experts that the tokens are divided among evenly.
fn plan_matmul(case: &Case, format: Format, matrix: &Matrix) -> Result<(Matmul, Shape, usize)> {
    let input_row_count = case.token_count * matrix.used_expert_count();
    let mut expert_counts = 1..=matrix.expert_count().min(input_row_count);
    let expert_count = expert_counts.rfind(|&count| input_row_count.is_multiple_of(count)).unwrap_or(1);
    let activation = format.activations().iter().find(|activation| activation.row_bytes(matrix.length).is_ok());
    let activation = *activation.context("the row length is not a multiple of an activation block length")?;
    let shape =
        Shape { format, activation, rows: matrix.rows, length: matrix.length, tokens: input_row_count / expert_count };
    Ok((Matmul::new(Engine::default(), shape, case.thread_count)?, shape, expert_count))
}

/// One matmul of a batch, with the state that its threads share.
struct Task<'a> {
    plan: Matmul,
    shape: Shape,
    weights: &'a [u8],
    next_chunk: AtomicUsize,
    job: OnceLock<Job<'a>>,
}

/// What the threads of a batch share.
struct SharedState<'a> {
    c_functions: Option<&'a CFunctions>,
    barrier: SpinBarrier,
    input: &'a [f32],
    packed_activations: *mut [u8],
    output: *mut [f32],
}

// SAFETY: only `run_task` dereferences the pointers, and it separates conflicting accesses with the barrier.
unsafe impl Sync for SharedState<'_> {}

impl SharedState<'_> {
    /// Packs this thread's tokens, then computes chunks until none is left.
    ///
    /// # Safety
    /// Each `thread_index` below `barrier.thread_count` must call this once for `task`, on the same sequence of tasks.
    /// `packed_activations` must be valid for `task.plan.prepared_bytes()` bytes, and `output` for its whole length.
    unsafe fn run_task(&self, task: &Task<'_>, thread_index: usize, scratch: &mut [u8]) {
        let (Task { plan, shape, weights, .. }, threads) = (task, self.barrier.thread_count);
        let Shape { format, activation, rows, length, tokens } = *shape;
        debug_assert!(thread_index < threads && plan.prepared_bytes() <= self.packed_activations.len());
        let (weight_type, activation_type) = (format.ggml_type(), activation.ggml_type());
        let matmul = ternel_matmul { weight_type, activation_type, rows, length, tokens, threads };
        let first_token = tokens * thread_index / threads;
        let token_count = tokens * (thread_index + 1) / threads - first_token;
        let (input, row_bytes) =
            (&self.input[first_token * length..], format.row_bytes(length).expect("it was planned"));
        // SAFETY: the threads' token ranges are disjoint and within `packed_activations`. After the barrier it is only
        // read, and each chunk of `output` is written by the one thread that claims it.
        unsafe {
            let packed_start = self.packed_activations.cast::<u8>().add(first_token * plan.token_bytes());
            let packed = std::slice::from_raw_parts_mut(packed_start, token_count * plan.token_bytes());
            if let Some(CFunctions { prepare, compute, .. }) = self.c_functions {
                let (values, destination) = (input.as_ptr(), packed.as_mut_ptr().cast());
                assert_eq!(prepare(&matmul, token_count, values, input.len(), length, destination, packed.len()), 0);
                self.barrier.wait();
                let operands = ternel_operands {
                    weights: weights.as_ptr().cast(),
                    weight_bytes: weights.len(),
                    weight_stride: row_bytes,
                    prepared: self.packed_activations.cast(),
                    prepared_bytes: self.packed_activations.len(),
                    out: self.output.cast(),
                    out_count: self.output.len(),
                    out_stride: rows,
                };
                let chunks = std::iter::repeat_with(|| task.next_chunk.fetch_add(1, Ordering::Relaxed));
                for chunk in chunks.take_while(|&chunk| chunk < plan.shares()) {
                    assert_eq!(compute(&matmul, &operands, chunk, scratch.as_mut_ptr().cast(), scratch.len()), 0);
                }
            } else {
                plan.prepare_f32(input, length, packed).expect("the pool is sized for the case");
                self.barrier.wait();
                let job = task.job.get_or_init(|| {
                    let job = plan.job(weights, row_bytes, &*self.packed_activations, &mut *self.output, rows);
                    job.expect("the pool is sized for the case")
                });
                job.work(scratch).expect("the scratch is sized for the case");
            }
        }
        self.barrier.wait();
    }
}

impl ApiRunner {
    /// # Safety
    /// `path` must be Ternel's shared library, whose code runs.
    pub unsafe fn with_c_library(path: &Path) -> Result<Self> {
        // SAFETY: `path` is Ternel's library, and the fields have the signatures in ternel.h.
        let c_functions = unsafe {
            let library = Library::new(path)?;
            let (prepare, compute) = (*library.get(b"ternel_prepare_f32")?, *library.get(b"ternel_matmul_compute")?);
            CFunctions { prepare, compute, _library: library }
        };
        Ok(Self { c_functions: Some(c_functions), ..Self::default() })
    }
}

impl Runner for ApiRunner {
    fn load_case(&mut self, case: &Case) -> Result<bool> {
        self.case = None;
        self.scratch.resize_with(case.thread_count, Buffer::default);
        let &Work::Matmuls { format, ref matrices, .. } = &case.work else { return Ok(false) };
        for matrix in matrices {
            let Ok((plan, ..)) = plan_matmul(case, format, matrix) else { return Ok(false) };
            self.packed_activations.reserve(plan.prepared_bytes())?;
            self.scratch.iter_mut().try_for_each(|scratch| scratch.reserve(plan.scratch_bytes()).map(drop))?;
        }
        self.batches =
            self.pool.prepare_matmuls(case, false, |row_length| format.row_bytes(row_length).unwrap_or(0))?;
        self.case = Some(case.clone());
        Ok(true)
    }

    fn run_batch(&mut self) -> Result<(usize, Duration)> {
        let Some(case @ Case { work: Work::Matmuls { format, matrices, .. }, .. }) = &self.case else {
            bail!("no case is loaded")
        };
        self.batch_index += 1;
        let batch = &self.batches[self.batch_index % self.batches.len()];
        let (all_weights, mut tasks) = (&*self.pool.weights.as_bytes(), Vec::new());
        for (matrix, offset) in batch {
            let (plan, shape, expert_count) = plan_matmul(case, *format, matrix)?;
            let expert_bytes = shape.rows * format.row_bytes(shape.length)?;
            for index in 0..expert_count {
                let expert_index = (self.batch_index * expert_count + index) % matrix.expert_count();
                let weights = &all_weights[offset + expert_index * expert_bytes..];
                tasks.push(Task { plan, shape, weights, next_chunk: AtomicUsize::new(0), job: OnceLock::new() });
            }
        }
        let shared = SharedState {
            c_functions: self.c_functions.as_ref(),
            barrier: SpinBarrier { thread_count: case.thread_count, arrival_count: AtomicUsize::new(0) },
            input: self.pool.input.as_floats(),
            packed_activations: self.packed_activations.as_bytes(),
            output: self.pool.output.as_floats(),
        };
        let run_tasks = |thread_index: usize, scratch: &mut Buffer| {
            shared.barrier.wait();
            let start = Instant::now();
            for task in &tasks {
                // SAFETY: there is one thread for each scratch buffer, each runs all of `tasks` in order, and
                // `load_case` sized `packed_activations` for every plan.
                unsafe { shared.run_task(task, thread_index, scratch.as_bytes()) };
            }
            start.elapsed()
        };
        let (own_scratch, other_scratch) = self.scratch.split_first_mut().context("the thread count is 0")?;
        let leave_parent_cpu = create_migration_callback();
        let elapsed = std::thread::scope(|scope| {
            for (index, scratch) in other_scratch.iter_mut().enumerate() {
                scope.spawn(move || {
                    leave_parent_cpu();
                    run_tasks(index + 1, scratch)
                });
            }
            run_tasks(0, own_scratch)
        });
        Ok((batch.len() / matrices.len(), elapsed))
    }
}
