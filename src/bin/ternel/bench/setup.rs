//! The configuration that every benchmark report starts with.

use std::fmt;

#[derive(serde::Serialize)]
pub struct Setup {
    version: &'static str,
    #[serde(rename = "tier")]
    isa: &'static str,
    #[serde(rename = "threads")]
    thread_count: usize,
}

impl Setup {
    pub fn new(thread_count: usize) -> Self {
        Self { version: ternel::VERSION, isa: ternel::Engine::default().isa().name(), thread_count }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, isa, thread_count } = self;
        write!(f, "Ternel {version} on {thread_count} thread{} with {isa}", if *thread_count == 1 { "" } else { "s" })
    }
}
