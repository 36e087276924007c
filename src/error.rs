use crate::{Activation, Format, Isa};

/// The reason that a call failed. A failed call has written nothing. `what` is the name of the invalid argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("`{what}` ({size}) is not a multiple of the block size ({block})")]
    PartialBlock { what: &'static str, size: usize, block: usize },
    #[error("`{what}` holds {size} elements, but {needed} are required")]
    ShortBuffer { what: &'static str, size: usize, needed: usize },
    #[error("`{what}` holds {size} elements, but the other operand requires exactly {expected}")]
    LengthMismatch { what: &'static str, size: usize, expected: usize },
    #[error("the stride of `{what}` ({stride}) is less than its row size ({row})")]
    ShortStride { what: &'static str, stride: usize, row: usize },
    #[error("a size computed from `{what}` exceeds isize::MAX")]
    Overflow { what: &'static str },
    #[error("`{what}` ({value}) is outside the range {low} to {high}")]
    OutOfRange { what: &'static str, value: usize, low: usize, high: usize },
    #[error("`chunk_index` ({share}) is not less than the matmul's chunk count ({shares})")]
    NoSuchShare { share: usize, shares: usize },
    #[error("`{what}` is a null or misaligned pointer")]
    BadPointer { what: &'static str },
    #[error("{format} weights do not support {activation} activations")]
    Pairing { format: Format, activation: Activation },
    #[error("`values[{index}]` is NaN or infinite, so it cannot be quantized")]
    NotFinite { index: usize },
    #[error("unknown {what}")]
    Unknown { what: &'static str },
    #[error("this CPU or operating system does not support {0}")]
    Unsupported(Isa),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

pub(crate) fn count_blocks(what: &'static str, size: usize, block: usize) -> Result<usize> {
    if size.is_multiple_of(block) { Ok(size / block) } else { Err(Error::PartialBlock { what, size, block }) }
}

pub(crate) fn check_capacity(what: &'static str, size: usize, needed: usize) -> Result<()> {
    if size >= needed { Ok(()) } else { Err(Error::ShortBuffer { what, size, needed }) }
}

pub(crate) fn checked_size(what: &'static str, a: usize, b: usize) -> Result<usize> {
    a.checked_mul(b).filter(|&size| size <= isize::MAX as usize).ok_or(Error::Overflow { what })
}

/// Checks that a buffer of `size` elements holds `count` rows of `row` elements that start `stride` elements apart.
pub(crate) fn check_strided_buffer(
    what: &'static str,
    size: usize,
    count: usize,
    row: usize,
    stride: usize,
) -> Result<()> {
    if stride < row {
        return Err(Error::ShortStride { what, stride, row });
    }
    let Some(last_row_index) = count.checked_sub(1) else { return Ok(()) };
    check_capacity(
        what,
        size,
        checked_size(what, last_row_index, stride)?.checked_add(row).ok_or(Error::Overflow { what })?,
    )
}
