//! Queries a host's libllama, and times decode steps with it.

use super::ffi::{self, LOG_LEVEL_WARN, LlamaBatch, LlamaFunctions, Opaque, RegistryFunctions, TYPE_F32};
use super::probe::write_probe_file;
use super::protocol::{BatchShape, ModelRun};
use anyhow::{Context, Result, ensure};
use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;
use ternel::testing::internals::LoadedModule;

/// The warnings and errors that libllama has logged.
static LOGGED_PROBLEMS: Mutex<String> = Mutex::new(String::new());

/// # Safety
/// `text` must be null or NUL-terminated.
unsafe extern "C" fn record_log_message(level: c_int, text: *const c_char, _: *mut c_void) {
    if (LOG_LEVEL_WARN..=LOG_LEVEL_WARN + 1).contains(&level) {
        // SAFETY: `text` is null or NUL-terminated.
        LOGGED_PROBLEMS.lock().unwrap_or_else(PoisonError::into_inner).extend(unsafe { ffi::copy_string(text) });
    }
}

fn take_logged_problems() -> String {
    std::mem::take(&mut LOGGED_PROBLEMS.lock().unwrap_or_else(PoisonError::into_inner))
}

pub struct Llama(LlamaFunctions);

impl Llama {
    /// Loads libllama, and the backends in the directory of `cpu_library`.
    ///
    /// # Safety
    /// `path` must be the libllama of the same build as `cpu_library`. Its code runs.
    pub unsafe fn open(path: &Path, cpu_library: &Path) -> Result<Self> {
        // SAFETY: `path` is libllama, so it and its dependencies have llama.cpp's signatures.
        unsafe {
            let functions = LlamaFunctions::find(ffi::load_permanently(path)?)?;
            (functions.llama_log_set)(record_log_message, std::ptr::null_mut());
            // On Windows, a lookup in libllama does not reach libggml.
            let has_registry =
                |module: &LoadedModule| !module.find_symbol(c"ggml_backend_load_all_from_path").is_null();
            let module = LoadedModule::iter_all().find(has_registry).context("this build has no backend registry")?;
            let registry = RegistryFunctions::find(Box::leak(Box::new(module)))?;
            (registry.ggml_backend_load_all_from_path)(ffi::to_c_path(&cpu_library.with_file_name(""))?.as_ptr());
            (functions.llama_backend_init)();
            Ok(Self(functions))
        }
    }

    /// Returns null on failure.
    fn load_model(&self, path: &Path) -> Result<Opaque> {
        take_logged_problems();
        // SAFETY: the path is NUL-terminated, and the parameters are this library's own.
        Ok(unsafe {
            (self.0.llama_model_load_from_file)(ffi::to_c_path(path)?.as_ptr(), (self.0.llama_model_default_params)())
        })
    }

    /// Returns the error for a model that has nothing but an architecture, with that name and the path removed.
    fn get_probe_error(&self, architecture: &str) -> Result<String> {
        let file = write_probe_file(architecture, TYPE_F32)?;
        ensure!(self.load_model(&file)?.is_null(), "libllama loaded a model that has no hyperparameters");
        Ok(take_logged_problems().replace(&*file.to_string_lossy(), "").replace(&format!("'{architecture}'"), ""))
    }

    /// libllama has no function for this. An architecture is missing if it fails exactly as a fictitious one does;
    /// an implemented one fails later, on a missing hyperparameter. Returns `None` if those two cases look the same.
    pub fn implements_architecture(&self, architecture: &str) -> Result<Option<bool>> {
        let unknown_error = self.get_probe_error("no-such-architecture")?;
        let is_conclusive = self.get_probe_error("llama")? != unknown_error;
        is_conclusive.then(|| Ok(self.get_probe_error(architecture)? != unknown_error)).transpose()
    }

    /// Returns the seconds per decode step for each shape in `run`.
    pub fn time_batches(&self, run: &ModelRun) -> Result<Vec<f64>> {
        let model = self.load_model(run.model.as_ref())?;
        ensure!(!model.is_null(), "llama.cpp cannot load the model: {}", take_logged_problems().trim());
        // SAFETY: `model` is a loaded model, and it is freed after its last context.
        unsafe {
            let seconds = run.shapes.iter().map(|&shape| self.time_shape(model, run, shape)).collect();
            (self.0.llama_model_free)(model);
            seconds
        }
    }

    /// Decodes from an empty context, with logits for every token. The first step is a warm-up.
    ///
    /// # Safety
    /// `model` must be a loaded model of this library.
    unsafe fn time_shape(&self, model: Opaque, run: &ModelRun, shape: BatchShape) -> Result<f64> {
        let (BatchShape { sequence_count, tokens_per_sequence }, functions) = (shape, &self.0);
        let (token_count, mut rng) = (sequence_count * tokens_per_sequence, fastrand::Rng::with_seed(1));
        let sequence_ids: Vec<i32> = (0..token_count).map(|index| (index / tokens_per_sequence) as i32).collect();
        let sequence_id_lists: Vec<_> = sequence_ids.iter().map(std::ptr::from_ref).collect();
        let (list_lengths, logit_flags) = (vec![1; token_count], vec![1; token_count]);
        // SAFETY: `model` is loaded, `context` is checked, and each array of a batch has `token_count` elements.
        unsafe {
            let vocabulary_size = (functions.llama_vocab_n_tokens)((functions.llama_model_get_vocab)(model));
            let mut params = (functions.llama_context_default_params)();
            params.0.n_seq_max = sequence_count as u32;
            params.0.n_ctx =
                (sequence_count * (tokens_per_sequence * (run.step_count + 1)).next_multiple_of(256)) as u32;
            let context = (functions.llama_init_from_model)(model, params);
            ensure!(!context.is_null(), "llama.cpp cannot create a context: {}", take_logged_problems().trim());
            (functions.llama_set_n_threads)(context, run.thread_count as i32, run.thread_count as i32);
            let mut decode_step = |step: usize| {
                let tokens: Vec<i32> = (0..token_count).map(|_| rng.i32(0..vocabulary_size.max(1))).collect();
                let get_position = |index| (step * tokens_per_sequence + index % tokens_per_sequence) as i32;
                let positions: Vec<i32> = (0..token_count).map(get_position).collect();
                let batch = LlamaBatch {
                    n_tokens: token_count as i32,
                    token: tokens.as_ptr(),
                    embd: std::ptr::null(),
                    pos: positions.as_ptr(),
                    n_seq_id: list_lengths.as_ptr(),
                    seq_id: sequence_id_lists.as_ptr(),
                    logits: logit_flags.as_ptr(),
                };
                let status = (functions.llama_decode)(context, batch);
                (functions.llama_synchronize)(context);
                ensure!(status == 0, "llama_decode failed with status {status}: {}", take_logged_problems().trim());
                Ok(())
            };
            let seconds = decode_step(0).and_then(|()| {
                let start = Instant::now();
                (1..=run.step_count).try_for_each(decode_step)?;
                Ok(start.elapsed().as_secs_f64() / run.step_count as f64)
            });
            (functions.llama_free)(context);
            seconds
        }
    }
}
