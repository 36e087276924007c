//! Conditions that make a benchmark's figures unreliable.

use crate::measure::Estimate;
use crate::output::TextReport;
use crate::system;

/// Serializes as a list of messages.
#[derive(Default, serde::Serialize)]
#[serde(transparent)]
pub struct Warnings {
    messages: Vec<String>,
    #[serde(skip)]
    has_load_warning: bool,
}

impl Warnings {
    pub fn add(&mut self, message: impl Into<String>) {
        self.messages.push(message.into());
    }

    /// Warns, at most once, if fewer than `thread_count` CPUs are idle. No candidate may be running.
    pub fn check_cpu_load(&mut self, thread_count: usize) {
        if self.has_load_warning {
            return;
        }
        let (busy_count, cpu_count) = system::measure_cpu_load();
        self.has_load_warning = busy_count > cpu_count.saturating_sub(thread_count) as f32 + 0.4;
        if self.has_load_warning {
            self.add(format!(
                "other programs kept {busy_count:.1} of {cpu_count} CPUs busy, so these figures are unreliable"
            ));
        }
    }

    pub fn check_stability(&mut self, mut ratios: impl Iterator<Item = Estimate>) {
        if !ratios.all(|ratio| ratio.is_stable()) {
            self.add("the ratios marked unstable varied by 50% or more; use an idle machine, or more --rounds");
        }
    }

    pub fn write_text(&self, text: &mut TextReport) {
        self.messages.iter().for_each(|message| text.add_line(format_args!("warning: {message}")));
    }
}
