//! Determines whether a host can run a model, with or without Ternel.

use crate::host::Host;
use crate::host::binary::Binary;
use crate::model::{Model, ROTATION_VERSION_KEY};
use crate::process::Worker;
use crate::tensor_type::TensorType;
use anyhow::Result;

#[derive(Default)]
pub struct Compatibility {
    /// A missing architecture or rotation, which no conversion can work around.
    pub missing_feature: Option<String>,
    pub missing_types: Vec<TensorType>,
    /// What could not be checked, and why.
    pub notes: Vec<String>,
}

/// Returns the rotation metadata key that `llama_library` does not read. It would ignore the key silently.
fn find_unread_rotation_key(llama_library: &Binary, model: &Model) -> Option<&'static str> {
    let keys_by_min_version = [(1, ROTATION_VERSION_KEY), (2, "prism.hadamard.tied_output")];
    let version = model.rotation_version?;
    let mut required_keys = keys_by_min_version.into_iter().filter(|&(min_version, _)| version >= min_version);
    required_keys.find(|(_, key)| !llama_library.contains(key)).map(|(_, key)| key)
}

/// Returns the model's ternary types whose names are not among the strings of the host's ggml.
fn find_unnamed_types(host: &Host, model: &Model) -> Vec<TensorType> {
    let Some(binary) = Binary::open(host.main_file()) else { return Vec::new() };
    let is_unnamed = |tensor_type: &TensorType| {
        let name = TensorType::from_id(tensor_type.id).to_string().to_lowercase();
        (tensor_type.format().is_some() || *tensor_type == TensorType::I2_S) && !binary.contains(&format!("{name}\0"))
    };
    model.types.iter().map(|summary| summary.tensor_type).filter(is_unnamed).collect()
}

impl Compatibility {
    /// `worker` has `host` open, or is `None` for a host that cannot be loaded.
    pub fn assess(host: &Host, mut worker: Option<&mut Worker>, model: &Model) -> Result<Self> {
        let mut result = Self::default();
        if let Some(worker) = &mut worker {
            for tensor_type in model.types.iter().map(|summary| summary.tensor_type) {
                let host_type = worker.describe_type(tensor_type.id)?;
                if !host_type.is_some_and(|host_type| host_type == tensor_type || !tensor_type.is_known()) {
                    result.missing_types.push(tensor_type);
                }
            }
        } else {
            result.missing_types = find_unnamed_types(host, model);
            result.notes.push("this build cannot be loaded, so only the names of ternary types were checked".into());
        }
        let library_path = host.find_llama_library();
        let Some((library, library_path)) = library_path.as_deref().and_then(Binary::open).zip(library_path) else {
            result.notes.push("the architecture was not checked, because this build has no libllama".into());
            return Ok(result);
        };
        let architecture = &model.architecture;
        // Without the name among its strings, a library cannot implement an architecture. The converse is not true.
        let has_architecture = match worker {
            _ if !library.contains(&format!("{architecture}\0")) => Ok(Some(false)),
            Some(worker) => worker.query_architecture(&library_path, architecture),
            None => Ok(None),
        };
        if let Ok(Some(false)) = has_architecture {
            result.missing_feature =
                Some(format!("it lacks the architecture {architecture}, so no other tensor format would help"));
        } else if let Some(key) = find_unread_rotation_key(&library, model) {
            result.missing_feature = Some(format!(
                "it lacks the model's Hadamard rotation ({key}), so its output would be nonsense. Update llama.cpp; \
                 Bonsai 2 needs b11556 or later"
            ));
        } else if !matches!(has_architecture, Ok(Some(true))) {
            let cause = has_architecture.err().map(|error| format!(": {error:#}")).unwrap_or_default();
            result.notes.push(format!("libllama has the name {architecture}, but could not be asked about it{cause}"));
        }
        Ok(result)
    }

    /// Returns why the host cannot run the model.
    pub fn describe_problem(&self) -> Option<String> {
        let type_names: Vec<_> = self.missing_types.iter().map(TensorType::to_string).collect();
        let missing_types = (!type_names.is_empty()).then(|| format!("it lacks {}", type_names.join(" and ")));
        let cause = self.missing_feature.clone().or(missing_types)?;
        Some(format!("this llama.cpp cannot run the model, with or without Ternel: {cause}"))
    }
}
