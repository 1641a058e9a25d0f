//! `peer-dlpack info`.

use serde_json::json;

use crate::{Ran, on_simulator, program, simulator, without_gpu};

#[test]
fn it_describes_the_driver_the_devices_and_their_peers() {
    let machine = "peer=one-way,version=12.4,memory=1G,pools=0,leaks=1";
    let report = Ran::ok(&mut on_simulator(machine, "info --json")).json();
    assert_eq!(report["driver"]["library"], json!(simulator()));
    assert_eq!(report["driver"]["cuda_version"], "12.4");
    assert_eq!(report["environment"]["CUDA_SIM"], machine);
    assert_eq!(report["simulated"], true);
    let [first, second] = [0, 1].map(|ordinal| &report["devices"][ordinal]);
    assert_eq!(first["memory_bytes"], 1 << 30);
    assert_eq!(first["capabilities"]["pools"], false);
    assert_eq!(first["peer_access"], json!([null, false]));
    assert_eq!(second["peer_access"], json!([true, null]));

    let text = Ran::ok(&mut on_simulator(machine, "info")).stdout;
    assert!(
        text.ends_with("cuda:0  -       no\ncuda:1  yes     -\n"),
        "{text}"
    );
}

#[test]
fn it_needs_no_context() {
    let machine = "hide=cuDevicePrimaryCtxRetain+cuDeviceGetPCIBusId";
    let report = Ran::ok(&mut on_simulator(machine, "info --json")).json();
    let gpu = &report["devices"][0];
    // The one refusal costs only its own field.
    assert!(gpu["pci_bus_id"].is_null() && gpu["uuid"].is_string());
    assert_eq!(gpu["errors"].as_array().unwrap().len(), 1);
}

#[test]
fn it_reports_on_a_machine_with_no_gpu() {
    let text = Ran::ok(&mut on_simulator("devices=0", "info")).stdout;
    assert!(text.contains("CUDA version: 13.0") && text.contains("CUDA_ERROR_NO_DEVICE"));

    let report = Ran::ok(&mut without_gpu("info --json")).json();
    assert!(report["error"].is_string() && report["simulated"] == false);
    assert_eq!(report["devices"], json!([]));
}

#[test]
fn symbols_are_listed_where_cuinit_would_fail() {
    let text = Ran::ok(&mut on_simulator("devices=0", "info --symbols")).stdout;
    assert!(text.lines().all(|line| line.split(' ').count() == 2));
    for line in [
        "cuInit cuInit",
        "cuMemAlloc cuMemAlloc_v2",
        "cuArrayCreate cuArrayCreate_v2",
    ] {
        assert!(text.lines().any(|it| it == line), "{line}");
    }
    let report = Ran::ok(&mut on_simulator("devices=0", "info --symbols --json")).json();
    assert_eq!(report.as_object().unwrap().len(), text.lines().count());
}

#[test]
#[ignore = "needs a GPU"]
fn a_real_gpu_answers_every_question() {
    let report = Ran::ok(&mut program("info --json")).json();
    assert!(report["error"].is_null() && report["simulated"] == false);
    assert_eq!(report["devices"][0]["errors"], json!([]));
}
