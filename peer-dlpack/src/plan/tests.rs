//! The plans against plain enumeration.

use std::collections::BTreeSet;
use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const DST: u64 = 1 << 30;
const SRC: u64 = 2 << 30;
const STAGING: u64 = 3 << 30;

fn layout(shape: &[usize], strides: &[isize], bits: usize) -> Layout {
    Layout::new(shape, Some(strides), bits).unwrap()
}

fn plan(dst: &Layout, src: &Layout) -> CopyPlan {
    CopyPlan::new((DST, dst), (SRC, src), Lead::Dst).unwrap()
}

/// The address of every byte of every element, in row-major order.
fn bytes_of(layout: &Layout, first: u64) -> Vec<u64> {
    let size = layout.element_bits() / 8;
    let steps = layout.strides().iter().map(|stride| stride * size as isize);
    let axes = layout.shape().iter().copied().zip(steps).chain([(size, 1)]);
    axes.fold(vec![first], |outer, (len, step)| {
        let along = |at: u64| (0..len as i64).map(move |i| at.wrapping_add_signed(i * step as i64));
        outer.into_iter().flat_map(along).collect()
    })
}

fn walk(segment: Segment<'_>) -> impl Iterator<Item = (u64, u64)> {
    (segment.positions.clone()).map(move |position| segment.addresses(position))
}

/// Two layouts of one shape, with any strides at all.
fn layouts() -> impl Strategy<Value = (Layout, Layout)> {
    let stride = || prop_oneof![-20..20_isize, 1..5_isize];
    (vec((1..5_usize, stride(), stride()), 0..4), 1..4_usize).prop_map(|(axes, size)| {
        let (shape, dst, src): (Vec<_>, Vec<_>, Vec<_>) = axes.into_iter().collect();
        (
            layout(&shape, &dst, 8 * size),
            layout(&shape, &src, 8 * size),
        )
    })
}

fn extents() -> impl Strategy<Value = Vec<Range<u64>>> {
    vec(
        (0..60_u64, 0..20_u64).prop_map(|(at, len)| at..at + len),
        0..5,
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_layout_knows_its_extent_density_and_overlap((layout, _) in layouts()) {
        let bytes = bytes_of(&layout, DST);
        let distinct: BTreeSet<_> = bytes.iter().copied().collect();
        let extent = *distinct.first().unwrap()..distinct.last().unwrap() + 1;
        let is_distinct = distinct.len() == bytes.len();
        let packed = DST..DST + bytes.len() as u64;
        prop_assert_eq!(layout.byte_len(), bytes.len());
        prop_assert_eq!(layout.ensure_no_self_overlap().is_ok(), is_distinct);
        prop_assert_eq!(layout.is_dense(), is_distinct && extent == packed);
        prop_assert_eq!(layout.is_row_major(), bytes.into_iter().eq(packed.clone()));
        prop_assert_eq!(layout.extent_at(DST), Some(extent));
        prop_assert_eq!(layout.of_copy().extent_at(DST), Some(packed));
    }

    #[test]
    fn a_pairing_visits_each_pair_of_bytes_once((dst, src) in layouts(), src_leads: bool) {
        let lead = if src_leads { Lead::Src } else { Lead::Dst };
        let plan = CopyPlan::new((DST, &dst), (SRC, &src), lead).unwrap();
        let mut got: Vec<_> = walk(plan.whole()).collect();
        let mut wanted: Vec<_> = bytes_of(&dst, DST).into_iter().zip(bytes_of(&src, SRC)).collect();
        got.sort_unstable();
        wanted.sort_unstable();
        prop_assert_eq!(got, wanted);
    }

    #[test]
    fn gathering_then_scattering_is_the_copy_in_windows_of_any_size(
        batch in vec(layouts(), 1..4),
        size in 1..200_usize,
    ) {
        let plans: Vec<_> = batch.iter().map(|(dst, src)| plan(dst, src)).collect();
        let [gather, scatter] = [Packed::Dst, Packed::Src].map(|side| BatchLayout::new(&plans, side).unwrap());
        let total = BatchLayout::bytes_of(&plans);
        prop_assert_eq!(gather.bytes(), total);
        let mut got = Vec::new();
        for start in (0..total).step_by(size) {
            let bytes = |batch: &BatchLayout| -> Vec<_> {
                batch.segments(start..total.min(start + size), STAGING).flat_map(walk).collect()
            };
            let (packed, unpacked) = (bytes(&gather), bytes(&scatter));
            prop_assert!(packed.is_sorted_by(|a, b| a.0 < b.0));
            for ((written, src), (dst, read)) in packed.into_iter().zip(unpacked) {
                prop_assert!(written == read && (STAGING..STAGING + size as u64).contains(&read));
                got.push((dst, src));
            }
        }
        let wanted: Vec<_> = plans.iter().flat_map(|plan| walk(plan.whole())).collect();
        prop_assert_eq!(got, wanted);
    }

    #[test]
    fn chunks_tile_the_move_and_stay_in_their_slots(
        total in prop_oneof![1..100_000_usize, 1..200_usize << 20],
        slot_bytes in (16..=22).prop_map(|power| 1_usize << power),
        granted in 1..20_usize,
        depth in 2..=16_usize,
    ) {
        let count = Chunks::slots_wanted(total, slot_bytes, depth).min(granted) as u64;
        let slots: Vec<_> = (0..count).map(|slot| STAGING + (slot << 24)).collect();
        let chunks = Chunks::new(total, &slots, slot_bytes, depth);
        prop_assert!((chunks.count().min(2)..=depth).contains(&chunks.depth()));
        let mut end = 0;
        for chunk in 0..chunks.count() {
            let (window, cell) = (chunks.window(chunk), chunks.staging(chunk));
            prop_assert!(window.start == end && !window.is_empty());
            let holds = |&slot: &u64| slot <= cell && cell + window.len() as u64 <= slot + slot_bytes as u64;
            prop_assert!(slots.iter().any(holds));
            for earlier in chunk.saturating_sub(chunks.depth() - 1)..chunk {
                prop_assert!(chunks.staging(earlier).abs_diff(cell) >= chunks.size() as u64);
            }
            end = window.end;
        }
        prop_assert_eq!(end, total);
    }

    #[test]
    fn an_extent_conflicts_if_it_meets_any_other_destination(written in extents(), read in extents()) {
        let meets = |extent: &Range<u64>| extent.clone().any(|at| written.iter().any(|w| w.contains(&at)));
        let overwritten: Vec<_> = (0..read.len()).filter(|&place| meets(&read[place])).collect();
        let found = Conflicts::new(written.iter().cloned(), read.into_iter(), |_| false);
        prop_assert_eq!(&found.overwritten, &overwritten);
        for (place, extent) in written.iter().enumerate() {
            let is_met = |other: usize| other != place && extent.clone().any(|at| written[other].contains(&at));
            let mut earlier = (0..place).filter(|&other| is_met(other));
            prop_assert!(earlier.all(|other| found.turn(other) < found.turn(place)));
            prop_assert!(found.turn(place) == 0 || (0..written.len()).any(is_met));
        }
    }
}

#[test]
fn equal_dense_layouts_are_flat_in_any_order_or_direction() {
    for strides in [[20, 5, 1], [1, 15, 3], [-20, 5, -1]] {
        let both = layout(&[3, 4, 5], &strides, 32);
        let plan = plan(&both, &both);
        assert!(plan.is_flat() && plan.run == 240, "{plan:?}");
    }
}

#[test]
fn only_wide_rows_of_one_legal_pitch_suit_the_copy_engine() {
    for (width, pitch, suits) in [
        (1024, 1030, true),
        (8, 1030, false),
        (1024, 5000, false),
        (1024, 0, false),
        (1024, -1030, false),
    ] {
        let rows = |pitch| layout(&[9, width], &[pitch, 1], 8);
        let plan = plan(&rows(width as isize), &rows(pitch));
        assert_eq!(plan.whole().suits_copy_engine(4096), suits, "{plan:?}");
    }
}

#[test]
fn a_window_splits_into_partial_and_whole_runs() {
    let plan = plan(
        &layout(&[9, 10], &[10, 1], 8),
        &layout(&[9, 10], &[11, 1], 8),
    );
    let split = |window| plan.segment(window).split_at_runs();
    assert_eq!(split(5..35), [5..10, 10..30, 30..35]);
    assert_eq!(split(10..30), [10..10, 10..30, 30..30]);
    assert_eq!(split(12..17), [12..17, 17..17, 17..17]);
}

#[test]
fn each_layout_gets_its_kernel() {
    let launch = |shape: &[usize], strides: &[isize]| {
        let dense = Layout::new(shape, None, 8).unwrap();
        Launch::of(&plan(&dense, &layout(shape, strides, 8)).whole())
    };
    assert!(matches!(launch(&[1000], &[2]), Launch::Strided(..)));
    assert!(matches!(launch(&[99, 99], &[1, 99]), Launch::Tiled { .. }));
    assert!(matches!(
        launch(&[2; 7], &[1, 2, 4, 8, 16, 32, 64]),
        Launch::Wide(..)
    ));
    assert!(matches!(launch(&[1 << 31], &[2]), Launch::Strided(..)));
    assert!(matches!(launch(&[(1 << 31) + 1], &[2]), Launch::Wide(..)));
}

#[test]
fn sizes_at_the_edge_of_the_address_space_never_wrap() {
    let lens = [0, 1, 2, 1 << 31, 1 << 62, isize::MAX as usize, usize::MAX];
    let strides = [isize::MIN, -(1 << 62), -1, 0, 1, 1 << 31, isize::MAX];
    let axes: Vec<_> = lens
        .iter()
        .flat_map(|&len| strides.map(|stride| (len, stride)))
        .collect();
    for (outer, inner) in axes.iter().flat_map(|a| axes.iter().map(move |b| (a, b))) {
        for bits in [1, 8, 255 * 65_535] {
            let Ok(src) = Layout::new(&[outer.0, inner.0], Some(&[outer.1, inner.1]), bits) else {
                continue;
            };
            let dst = src.of_copy();
            assert!(dst.ensure_no_self_overlap().is_ok());
            assert!(src.ensure_no_self_overlap().is_ok() || !src.is_dense());
            if src.len() > 0
                && let Ok(plan) = CopyPlan::new((DST, &dst), (SRC, &src), Lead::Dst)
            {
                assert_eq!(plan.gather().bytes(), src.byte_len());
            }
        }
    }
}

#[test]
fn neighbours_are_joined_up_to_the_end_of_their_allocation() {
    let starts = [0, 64, 128, 192, 256, 384, 448, 548];
    let runs = [64, 64, 64, 64, 64, 64, 100, 64];
    let plans: Vec<_> = (starts.into_iter().zip(runs))
        .map(|(start, run)| CopyPlan::flat(DST + start, SRC, run))
        .collect();
    let mut batch = BatchLayout::new(&plans, Packed::Src).unwrap();
    let end_of = |address| Ok(Some(DST + if address < DST + 192 { 192 } else { 1000 }));
    batch.join_neighbours(end_of).unwrap();
    let copies = (batch.segments(0..batch.bytes(), STAGING))
        .map(|it| (it.dst - DST, it.src - STAGING, it.run));
    // The last follows its neighbour in the tensors, but not in staging memory.
    let wanted = [
        (0, 0, 192),
        (192, 192, 128),
        (384, 320, 164),
        (548, 512, 64),
    ];
    assert_eq!(Vec::from_iter(copies), wanted);
}

#[test]
fn the_quick_way_to_a_layout_agrees_with_the_general_one() {
    let shapes = [0, 1, 3, 1 << 31, 1 << 62, usize::MAX];
    let strides = [-1, 0, 1, 3, 1 << 31, 1 << 62];
    for bits in [0, 1, 4, 8, 128] {
        for shape in shapes.iter().flat_map(|&a| shapes.map(|b| [a, b])) {
            for strides in strides.iter().flat_map(|&a| strides.map(|b| [a, b])) {
                let quick = Layout::of_dims(shape[..].into(), strides[..].into(), bits);
                let general = Layout::new(&shape, Some(&strides), bits);
                assert_eq!(format!("{quick:?}"), format!("{general:?}"));
            }
        }
    }
}
