use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{ALIGNMENT, Weights};

const MIB: usize = 1 << 20;

fn weights(sizes: Vec<usize>) -> Weights {
    Weights {
        sizes,
        fixed: Vec::new(),
        groups: Vec::new(),
        other_bytes: 0,
    }
}

fn least(weights: &Weights) -> usize {
    let message = weights.place(Some(0)).unwrap_err().to_string();
    message.split(' ').find_map(|it| it.parse().ok()).unwrap()
}

#[test]
fn resident_weights_are_spread_through_the_pass() {
    let placement = weights(vec![2 * MIB; 12]).place(Some(14 * MIB)).unwrap();
    let resident = (0..12).filter(|&it| placement.offsets[it].is_some());
    assert_eq!(Vec::from_iter(resident), [2, 5, 8, 11]);
    assert_eq!(placement.ring_bytes, 6 * MIB);
}

#[test]
fn an_embedding_stays_where_that_costs_less_than_a_ring_for_it() {
    let sizes = [vec![100 * MIB], [2 * MIB, 4096].repeat(200)].concat();
    let placement = weights(sizes).place(None).unwrap();
    assert_eq!(placement.ring_bytes, 6 * MIB);
    assert!(placement.offsets.iter().step_by(2).all(Option::is_some));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_placement_fits_its_budget_and_overlaps_nowhere(
        sizes in prop::collection::vec((1..64_usize, 0..20_u32).prop_map(|it| it.0 << it.1), 3..40),
        other_bytes in 0..1000_usize,
        share in prop::option::of(0..120_usize),
    ) {
        let (fixed, groups) = (vec![0], vec![vec![0, 1], vec![1, 2]]);
        let weights = Weights { sizes, fixed, groups, other_bytes };
        let (least, total) = (least(&weights), weights.sizes.iter().sum::<usize>());
        prop_assert!(weights.place(Some(least - 1)).is_err());
        let budget = share.map(|share| least + total * share.saturating_sub(10) / 100);
        let placement = weights.place(budget).unwrap();
        prop_assert!(budget.is_none_or(|it| placement.bytes + other_bytes <= it));
        prop_assert!(placement.offsets[0].is_some());
        let mut end = placement.ring_bytes;
        for (offset, size) in placement.offsets.iter().zip(&weights.sizes) {
            match offset {
                Some(offset) => {
                    prop_assert!(*offset >= end && offset.is_multiple_of(ALIGNMENT));
                    end = offset + size;
                }
                None => prop_assert!(*size <= placement.ring_bytes),
            }
        }
        prop_assert!(end <= placement.bytes);
        for group in &weights.groups {
            let streamed = group.iter().filter(|&&it| placement.offsets[it].is_none());
            prop_assert!(streamed.map(|&it| weights.sizes[it]).sum::<usize>() <= placement.ring_bytes);
        }
    }
}
