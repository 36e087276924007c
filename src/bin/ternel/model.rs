//! Summarizes a model's tensors, and estimates how much of it Ternel accelerates.

use crate::gguf::{self, Gguf};
use crate::tensor_type::TensorType;
use anyhow::{Result, ensure};
use serde::Serialize;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use ternel::Format;
use ternel::testing::internals::supports_float_matrix;
use ternel::testing::workload::Matrix;

pub const ROTATION_VERSION_KEY: &str = "prism.hadamard.version";

#[derive(Serialize)]
pub struct Model {
    /// The first file of a split model.
    #[serde(serialize_with = "crate::output::serialize_path")]
    pub path: PathBuf,
    #[serde(rename = "files")]
    pub file_count: usize,
    pub architecture: String,
    #[serde(rename = "weights")]
    pub weight_count: u64,
    /// Sorted by descending share of the weights.
    pub types: Vec<TypeSummary>,
    /// The ternary fraction of the matmul weights, which exclude an embedding table that is only indexed.
    #[serde(rename = "share_taken")]
    pub ternary_fraction: f64,
    /// Each distinct ternary matrix shape, with its format and its tensor count.
    #[serde(skip)]
    pub matrices: Vec<(Format, Matrix, usize)>,
    /// The version of Bonsai 2's Hadamard rotation, if the weights are rotated.
    #[serde(skip)]
    pub rotation_version: Option<u64>,
}

#[derive(Serialize)]
pub struct TypeSummary {
    name: String,
    id: u32,
    pub format: Option<Format>,
    #[serde(rename = "tensors")]
    pub tensor_count: usize,
    /// The tensors that are matmul weights which Ternel has a kernel for.
    #[serde(rename = "tensors_multiplied")]
    pub multiplied_tensor_count: usize,
    #[serde(rename = "share")]
    pub weight_fraction: f64,
    #[serde(skip)]
    pub tensor_type: TensorType,
}

/// Returns `(llama_cpp_path, model_path)`. A path is a model if it has the GGUF magic or extension.
pub fn classify_paths(paths: &[PathBuf]) -> Result<(Option<&Path>, Option<&Path>)> {
    let is_model = |path: &&Path| {
        let mut magic = [0; 4];
        let has_magic = path.is_file()
            && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && magic == gguf::MAGIC;
        has_magic || path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
    };
    let (models, hosts): (Vec<_>, Vec<_>) = paths.iter().map(PathBuf::as_path).partition(is_model);
    ensure!(models.len() < 2 && hosts.len() < 2, "expected at most one llama.cpp path and one model path");
    Ok((hosts.first().copied(), models.first().copied()))
}

impl Model {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::summarize(&Gguf::read(path)?))
    }

    pub fn summarize(gguf: &Gguf) -> Self {
        let header = gguf.main_header();
        let architecture = header.get_string("general.architecture").unwrap_or("unknown");
        let used_expert_count = header.get_integer(&format!("{architecture}.expert_used_count")).unwrap_or(1) as usize;
        let weight_count = gguf.iter_tensors().map(gguf::Tensor::element_count).fold(0, u64::saturating_add);
        let has_output_head = gguf.iter_tensors().any(|tensor| tensor.name == "output.weight");
        let (mut types, mut matrix_counts) = (BTreeMap::new(), BTreeMap::new());
        let (mut matmul_weight_count, mut ternary_weight_count) = (0.0, 0.0);
        for tensor in gguf.iter_tensors() {
            let (tensor_type, element_count) = (tensor.tensor_type, tensor.element_count() as f64);
            let summary = types.entry(tensor_type).or_insert_with(|| TypeSummary {
                name: tensor_type.to_string(),
                id: tensor_type.id,
                format: tensor_type.format(),
                tensor_count: 0,
                multiplied_tensor_count: 0,
                weight_fraction: 0.0,
                tensor_type,
            });
            summary.tensor_count += 1;
            summary.weight_fraction += element_count / weight_count.max(1) as f64;
            if tensor.rank < 2 || element_count == 0.0 || (has_output_head && tensor.name == "token_embd.weight") {
                continue;
            }
            matmul_weight_count += element_count;
            let [row_length, row_count, ne2, ne3] = tensor.ne.map(|size| size as usize);
            if let Some(format) = summary.format {
                ternary_weight_count += element_count;
                summary.multiplied_tensor_count += 1;
                matrix_counts.entry((format as usize, [row_count, row_length, ne2 * ne3])).or_insert((format, 0)).1 +=
                    1;
            } else if tensor_type.is_float() && ne2 * ne3 == 1 && supports_float_matrix(row_count, row_length) {
                summary.multiplied_tensor_count += 1;
            }
        }
        let mut types: Vec<_> = types.into_values().collect();
        types.sort_by(|left, right| right.weight_fraction.total_cmp(&left.weight_fraction));
        let matrices = matrix_counts.into_iter().map(|((_, [rows, length, expert_count]), (format, tensor_count))| {
            let experts = (expert_count > 1).then(|| (expert_count, used_expert_count.clamp(1, expert_count)));
            (format, Matrix { rows, length, experts }, tensor_count)
        });
        Self {
            path: gguf.shards[0].path.clone(),
            file_count: gguf.shards.len(),
            architecture: architecture.into(),
            weight_count,
            types,
            ternary_fraction: ternary_weight_count / f64::max(matmul_weight_count, 1.0),
            matrices: matrices.collect(),
            rotation_version: header.get_integer(ROTATION_VERSION_KEY),
        }
    }

    pub fn describe_speedup(&self) -> String {
        let percent = 100.0 * self.ternary_fraction;
        match self.ternary_fraction {
            _ if self.types.iter().any(|summary| summary.tensor_type == TensorType::I2_S) => {
                "llama.cpp does not load I2_S weights; `ternel convert` rewrites them in a format that it loads".into()
            }
            0.0 => "no ternary weights: only attention and the layer ops gain, mainly in long contexts".into(),
            ..0.5 => format!(
                "only {percent:.0}% of the multiplied weights are ternary: expect little gain except in long contexts"
            ),
            _ => format!("{percent:.0}% of the multiplied weights are ternary: this model gains"),
        }
    }
}
