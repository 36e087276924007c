//! The repacked layout: one row in each byte lane, and weights as 4-bit indices for a byte shuffle.
//!
//! A *tile* is as many rows as a vector has bytes. A *superblock* is 128 columns, or 256 for the TQ formats.
//!
//! ```text
//! matrix:     [row group of 4 tiles][superblock][tile]
//! superblock: [segment of 128 columns] then [scale][row] as f16
//! ```
//!
//! Within a sub-block, weight `p[16h + 4d + i]` is the one that meets that element of the packed activations.
//!
//! **Binary**, 1.125 bits a weight. A sub-block is four vectors. In vector `i`, bit `4h + d` is set for +1.
//!
//! **Triples**, 1.81 bits a weight with one scale for each 128. Three weights `w` are the number
//! `w[0] + 3 w[1] + 9 w[2]`, from -13 to 13, stored as its magnitude and its sign. A sub-block has ten triples and
//! a remainder of two weights:
//!
//! ```text
//! triple 2i + h, i < 4:  p[16h + i], p[16h + 4 + i], p[16h + 8 + i]    nibble h of vector i
//! triple 8 + h:          p[16h + 12], p[16h + 13], p[16h + 14]         nibble h of vector 4
//! remainder:             (p[15] + 1) + 3 (p[31] + 1)                   a nibble of the pair's last vector
//!
//! sub-block: 5 vectors of magnitudes, 1 with the sign of triple t in bit 7 - t
//! pair:      2 sub-blocks, 1 vector of their remainders
//! segment:   2 pairs, 1 vector with the sign of sub-block j's triple 8 + h in bit 7 - 2j - h
//! ```

mod decode;
mod encode;
mod layout;
mod reader;

pub(crate) use decode::{DigitTables, TileColumns};
pub(crate) use encode::{RepackError, encode_binary_entry, repack_rows};
pub(crate) use layout::{Binary, Encoding, GROUP_TILES, RepackedLayout, TILE_VECTORS, Triples};
pub(crate) use reader::PairReader;
