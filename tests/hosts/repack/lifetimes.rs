//! Copies are made once, shared by contexts and forked children, and freed with their model.

use super::{TENSOR_COUNT, WITHOUT_REPACK, get_repacked_count, write_edited_model};
use crate::common::{CommandOutput, Run, assert_contains, create_temp_directory};
use crate::setup::{Preload, compile_program, generate_model, get_total};
use std::ffi::OsStr;
use std::process::Command;

/// A line of the output of c_tests/model_lifetimes.c.
#[derive(Debug)]
struct RunReport {
    hash: u64,
    model_address: u64,
    model_resident_kib: u64,
    address_space_kib: u64,
    refused_mmap_count: u64,
}

fn parse_report(line: &str) -> RunReport {
    let fields: Vec<u64> = line.split(' ').map(|field| field.parse().unwrap()).collect();
    let [hash, model_address, model_resident_kib, address_space_kib, refused_mmap_count] = fields.try_into().unwrap();
    RunReport { hash, model_address, model_resident_kib, address_space_kib, refused_mmap_count }
}

/// Runs a scenario with `repack`, and asserts that each run has the logits that it has without.
fn run_scenario(scenario: &str, arguments: &[&dyn AsRef<OsStr>]) -> (Vec<RunReport>, CommandOutput) {
    let [(reports, output), (in_place_reports, _)] = ["all", WITHOUT_REPACK].map(|uses| {
        let mut command = Command::new(compile_program("model_lifetimes", "current", &["-rdynamic"]));
        command.arg(scenario).args(arguments).with_ternel().env("TERNEL_USE", uses).env("OMP_WAIT_POLICY", "passive");
        let output = command.assert_success();
        (Vec::from_iter(output.stdout.lines().map(parse_report)), output)
    });
    let list_hashes = |reports: &[RunReport]| Vec::from_iter(reports.iter().map(|report| report.hash));
    assert_eq!(list_hashes(&reports), list_hashes(&in_place_reports));
    (reports, output)
}

#[test]
fn fifty_models_loaded_at_one_address_get_their_own_copies_and_leak_nothing() {
    // The files have the same size, and different weights.
    let (reports, output) =
        run_scenario("reload", &[&generate_model("small", "q2_0"), &generate_model("small-g128", "q2_0")]);
    assert_eq!(get_repacked_count(&output), 50 * TENSOR_COUNT);
    let is_reuse = |pair: &&[RunReport]| pair[0].model_address == pair[1].model_address && pair[0].hash != pair[1].hash;
    assert!(reports.windows(2).filter(is_reuse).count() >= 25, "{reports:#?}");
    // The plan cache grows to 8 MiB, the size of four copies. Leaking would add 49.
    let copy_kib = get_total(&output, "repacked bytes") / 50 / 1024;
    assert!(reports[49].address_space_kib < reports[0].address_space_kib + 8 * copy_kib, "{reports:#?}");
}

#[test]
fn two_contexts_that_start_together_share_one_copy_and_leave_the_file_released() {
    let model = generate_model("1.7b", "q1_0");
    let (reports, output) = run_scenario("concurrent", &[&model]);
    assert_eq!((reports[0].hash, get_repacked_count(&output)), (reports[1].hash, 28 * 7 + 1));
    assert!(reports[1].model_resident_kib < model.metadata().unwrap().len() / 1024 / 10, "{reports:#?}");
}

#[test]
fn a_tied_embedding_is_looked_up_in_its_copy() {
    let (reports, _) = run_scenario("fork", &[&generate_model("small", "q2_0")]);
    // The prompt's tokens are spread over all 2003 rows of 144 bytes.
    assert!(reports[3].model_resident_kib < 2003 * 144 / 1024, "{reports:#?}");
}

#[test]
fn a_forked_child_inherits_the_copies_or_makes_its_own() {
    let (reports, output) = run_scenario("fork", &[&generate_model("small", "q2_0")]);
    assert!(reports.len() == 4 && reports.iter().all(|report| report.hash == reports[0].hash), "{reports:#?}");
    // Three processes log totals. The second child inherits the parent's count, and would double it by repacking again.
    assert_eq!(get_repacked_count(&output), 3 * TENSOR_COUNT, "{}", output.stderr);
}

#[test]
fn a_failed_allocation_keeps_the_earlier_copies_and_is_not_retried_for_each_token() {
    let directory = create_temp_directory();
    // The host has one buffer for the embedding and one for the layers. The tensor with unequal scales needs a third
    // allocation.
    let model = write_edited_model(directory.path(), |block| block[0] ^= 1);
    for (allowed_mmap_count, expected_count) in [("0", 0), ("2", TENSOR_COUNT - 1)] {
        let (reports, output) = run_scenario("fail", &[&model, &allowed_mmap_count]);
        assert_contains(&output.stderr, "computing weights in place: the copy could not be allocated");
        assert_eq!(get_repacked_count(&output), expected_count);
        // The 41 graphs have two shapes, and each plan makes one attempt for each buffer.
        assert!((1..=4).contains(&reports[0].refused_mmap_count), "{reports:#?}");
    }
}

#[test]
fn an_abort_during_repacking_stops_the_graph_and_keeps_the_finished_copies() {
    let model = generate_model("small-g128", "q2_0");
    let (reports, output) = run_scenario("abort", &[&model]);
    assert_eq!(get_repacked_count(&output), TENSOR_COUNT, "{reports:#?}");
    assert!(!output.stderr.contains("computing weights in place"), "{}", output.stderr);
}
