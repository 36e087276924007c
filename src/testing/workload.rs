//! The matrix and attention shapes that the command and the project's benchmarks time.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// The shape of a weight matrix, or of a stack of expert matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Matrix {
    pub rows: usize,
    /// The row length (K).
    pub length: usize,
    /// `(n_expert, n_expert_used)`, for a routed matmul.
    pub experts: Option<(usize, usize)>,
}

impl Matrix {
    /// The number of matrices in the tensor.
    pub fn expert_count(&self) -> usize {
        self.experts.map_or(1, |(total, _)| total)
    }

    /// The number of matrices that one token is multiplied by.
    pub fn used_expert_count(&self) -> usize {
        self.experts.map_or(1, |(_, used)| used)
    }
}

/// Parses `AxBxC`. A field that is not a number becomes 0.
fn parse_dimensions(text: &str) -> Vec<usize> {
    text.split(['x', 'X']).map(|size| size.trim().parse().unwrap_or(0)).collect()
}

impl FromStr for Matrix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let sizes = parse_dimensions(text);
        let is_in_range = sizes.iter().all(|size| (1..=1 << 20).contains(size));
        match sizes[..] {
            [rows, length] if is_in_range => Ok(Self { rows, length, experts: None }),
            [rows, length, total, used] if is_in_range && used <= total => {
                Ok(Self { rows, length, experts: Some((total, used)) })
            }
            _ => Err("expected ROWSxLENGTH or ROWSxLENGTHxEXPERTSxUSED, with sizes from 1 to 1048576".into()),
        }
    }
}

impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.rows, self.length)?;
        self.experts.map_or(Ok(()), |(total, used)| write!(f, "x{total}x{used}"))
    }
}

/// The matrices of one layer of each model: attention and feed-forward, or the experts.
pub const MODELS: [(&str, &str); 5] = [
    ("1.7b", "2048x2048 1024x2048 1024x2048 2048x2048 6144x2048 6144x2048 2048x6144"),
    ("8b", "4096x4096 1024x4096 1024x4096 4096x4096 12288x4096 12288x4096 4096x12288"),
    ("27b", "6144x5120 1024x5120 48x5120 5120x6144 17408x5120 17408x5120 5120x17408"),
    ("flash-next", "640x2560x512x10 2560x640x512x10"),
    ("maple", "512x2048x256x8 2048x512x256x8"),
];

/// Returns the matrices of one layer of a model in [`MODELS`].
pub fn layer(model: &str) -> Option<Vec<Matrix>> {
    let (_, matrices) = MODELS.iter().find(|(name, _)| name.eq_ignore_ascii_case(model))?;
    matrices.split(' ').map(|matrix| matrix.parse().ok()).collect()
}

/// The head counts and the head dimension of an attention op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub size: usize,
}

impl FromStr for Heads {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse_dimensions(text)[..] {
            [query @ 1..=1024, kv @ 1..=1024, size @ 1..=1024] if query % kv == 0 => Ok(Self { query, kv, size }),
            _ => Err("expected HEADSxKVHEADSxSIZE, with sizes from 1 to 1024 and HEADS a multiple of KVHEADS".into()),
        }
    }
}

impl fmt::Display for Heads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.query, self.kv, self.size)
    }
}
