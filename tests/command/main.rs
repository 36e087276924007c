//! Tests of the `ternel` command that need no llama.cpp build.

mod bench;
mod check;
#[path = "../common/mod.rs"]
mod common;
mod convert;
mod convert_files;
mod gguf;
mod measure;
mod run;
mod status;
mod support;
