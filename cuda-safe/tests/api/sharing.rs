//! Memory and flags that cross by descriptor. peer-dlpack's tests send them to real processes.

use std::fs::File;
use std::io::pipe;
use std::os::fd::{FromRawFd, OwnedFd};

use cuda_safe::{ErrorKind, FlagArray, Release, Result, Until};

use crate::common::{Lab, MOMENT, Watchdog, counting, refused};

#[test]
fn a_descriptor_keeps_the_memory_and_both_sides_see_writes() -> Result<()> {
    let (ours, theirs) = (Lab::new(), Lab::new());
    let memory = ours.context.create_shareable_physical(1)?;
    let (mut mapping, bytes) = (ours.context.map::<u32>(&memory)?, memory.bytes());
    let (descriptor, data) = (memory.export()?, counting(bytes / 4));
    let imported = theirs.context.import_physical(&descriptor, bytes)?;
    theirs
        .stream
        .upload(&mut theirs.context.map(&imported)?, &data)?;
    assert_eq!(ours.stream.to_vec(&mapping)?, data);
    refused(
        imported.export(),
        ErrorKind::InvalidArgument,
        &["pass on the descriptor"],
    );

    ours.stream.fill(&mut mapping, 8)?;
    mapping.unmap()?;
    drop((memory, imported, ours));
    let again = theirs
        .context
        .map::<u32>(&theirs.context.import_physical(descriptor, bytes)?)?;
    assert_eq!(theirs.stream.to_vec(&again)?, vec![8; bytes / 4]);
    Ok(())
}

#[test]
fn a_wrong_descriptor_or_size_is_refused() -> Result<()> {
    let lab = Lab::new();
    let (context, granule, invalid) = (
        &lab.context,
        lab.context.granularity()?,
        ErrorKind::InvalidArgument,
    );
    refused(
        context.create_physical(1)?.export(),
        invalid,
        &["create_shareable_physical"],
    );
    refused(
        context.import_physical(pipe().unwrap().0, granule),
        invalid,
        &["descriptor"],
    );
    let descriptor = context.create_shareable_physical(2 * granule)?.export()?;
    refused(
        context.import_physical(&descriptor, granule + 1),
        invalid,
        &["granularity"],
    );
    for wrong in [granule, 3 * granule] {
        let imported = context.import_physical(&descriptor, wrong)?;
        refused(context.map::<u8>(&imported), invalid, &["exact size"]);
    }

    // SAFETY: the name is terminated, and the descriptor is new.
    let unsealed = unsafe { File::from_raw_fd(libc::memfd_create(c"".as_ptr(), 0)) };
    unsealed.set_len(4096).unwrap();
    for wrong in [
        descriptor,
        pipe().unwrap().0.into(),
        OwnedFd::from(unsealed),
    ] {
        refused(
            context.import_host_flags::<u32>(wrong, 1),
            invalid,
            &["sealed"],
        );
    }
    let flags = context.create_host_flags::<u32>(4)?;
    refused(
        context.import_host_flags::<u64>(flags.export()?, 4),
        invalid,
        &["16 bytes"],
    );
    assert!(File::from(flags.export()?).set_len(0).is_err());
    for len in [0, usize::MAX] {
        refused(context.create_host_flags::<u32>(len), invalid, &["1 to"]);
    }
    Ok(())
}

#[test]
fn an_import_says_which_gpu_holds_it() -> Result<()> {
    let (ours, swapped, blind) = (
        Lab::simulated(""),
        Lab::simulated("visible=1+0"),
        Lab::simulated("visible=1"),
    );
    let memory = ours.context.create_shareable_physical(1)?;
    let import = |lab: &Lab| {
        lab.context
            .import_physical(memory.export()?, memory.bytes())
    };
    assert_eq!(import(&swapped)?.device().uuid()?, memory.device().uuid()?);
    refused(
        import(&blind),
        ErrorKind::InvalidArgument,
        &["GPU that this process sees"],
    );
    Ok(())
}

#[test]
fn arrays_of_flags_order_the_streams_of_two_importers() -> Result<()> {
    const LEN: usize = 300;
    let (ours, theirs) = (Lab::new(), Lab::new());
    let (host, device) = (
        ours.context.create_host_flags::<u64>(LEN)?,
        ours.context.create_device_flags::<u64>(LEN)?,
    );
    let imported: [FlagArray<u64>; 2] = [
        theirs.context.import_host_flags(host.export()?, LEN)?,
        theirs.context.import_device_flags(device.export()?, LEN)?,
    ];
    for (own, imported) in [host, device].into_iter().zip(imported) {
        assert_eq!((own.len(), own[1].address() - own[0].address()), (LEN, 8));
        assert!(own.iter().all(|it| matches!(it.load(), Ok(0))));
        refused(imported.export(), ErrorKind::InvalidArgument, &["imported"]);
        let _watchdog = Watchdog::new(&imported[LEN - 1], Until::AtLeast(LEN as u64));
        theirs
            .stream
            .wait_flag(&imported[LEN - 1], Until::AtLeast(LEN as u64))?;
        assert!(!theirs.stream.synchronize_timeout(MOMENT)?);

        let mut writes = ours.context.create_batch();
        for (flag, value) in own.iter().zip(1..) {
            writes.write(flag, value)?;
        }
        ours.stream.submit(&writes)?;
        drop((writes, own));
        theirs.stream.synchronize()?;
        assert!(
            imported
                .iter()
                .zip(1..)
                .all(|(flag, value)| flag.load().unwrap() == value)
        );
        assert_eq!(imported[0].release(Until::Equal(77))?, Release::Cancelled);
        assert_eq!(imported.iter().filter(|it| it.was_cancelled()).count(), 1);
    }
    Ok(())
}
