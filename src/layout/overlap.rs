//! Whether two views of one storage share an element.
//!
//! candle's `Layout::relation` compares address ranges, so it cannot tell that interleaved views,
//! such as the K and V halves of a cache, are apart.

use candle_core::Layout;

/// After this many steps the search gives up and reports an overlap. It would take exponential time
/// for adversarial strides, while the views that candle can make take a few steps.
const MAX_SEARCH_STEPS: usize = 4096;

/// Whether each index reaches the same element through both layouts.
pub(crate) fn same_elements(a: &Layout, b: &Layout) -> bool {
    let mut axes = a.dims().iter().zip(a.stride().iter().zip(b.stride()));
    a.start_offset() == b.start_offset()
        && a.dims() == b.dims()
        && axes.all(|(&dim, (a_stride, b_stride))| dim == 1 || a_stride == b_stride)
}

/// Whether the layouts may share an element. `false` is certain, while `true` can also mean that an
/// extent overflowed or that the search gave up.
pub(crate) fn may_overlap(a: &Layout, b: &Layout) -> bool {
    match (super::extent(a), super::extent(b)) {
        (Some(a_end), Some(b_end)) if a_end <= b.start_offset() || b_end <= a.start_offset() => {
            return false;
        }
        (Some(_), Some(_)) => {}
        _ => return true,
    }
    // The views share an element if `sum(index_a * stride_a) - sum(index_b * stride_b)` can equal
    // the distance between their starts. Axes with equal strides merge into one term of that sum,
    // and the terms are kept sorted by falling stride.
    let mut terms: Vec<Term> = Vec::new();
    for (layout, sign) in [(a, 1), (b, -1)] {
        for (&dim, &stride) in layout.dims().iter().zip(layout.stride()) {
            if dim == 1 || stride == 0 {
                continue;
            }
            let stride = stride as i128;
            let reach = sign * (dim as i128 - 1);
            let at = terms.partition_point(|term| term.stride > stride);
            if terms.get(at).is_none_or(|term| term.stride != stride) {
                terms.insert(at, Term { stride, min_factor: 0, max_factor: 0 });
            }
            terms[at].min_factor += reach.min(0);
            terms[at].max_factor += reach.max(0);
        }
    }
    let distance = b.start_offset() as i128 - a.start_offset() as i128;
    may_sum_to(&terms, distance, &mut { MAX_SEARCH_STEPS })
}

/// One term of the sum: `stride` times any integer from `min_factor` to `max_factor`.
struct Term {
    stride: i128,
    min_factor: i128,
    max_factor: i128,
}

/// Whether some choice of factors makes the terms add up to `target`, or the steps run out. The
/// terms come largest stride first, which leaves few factors to try for each.
fn may_sum_to(terms: &[Term], target: i128, steps_left: &mut usize) -> bool {
    let Some((term, rest)) = terms.split_first() else {
        return target == 0;
    };
    let rest_min: i128 = rest.iter().map(|term| term.min_factor * term.stride).sum();
    let rest_max: i128 = rest.iter().map(|term| term.max_factor * term.stride).sum();
    // Only the factors from `first` to `last` leave a remainder that the other terms can reach.
    let first = -(rest_max - target).div_euclid(term.stride);
    let last = (target - rest_min).div_euclid(term.stride);
    (first.max(term.min_factor)..=last.min(term.max_factor)).any(|factor| {
        *steps_left = steps_left.saturating_sub(1);
        *steps_left == 0 || may_sum_to(rest, target - factor * term.stride, steps_left)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    fn elements(layout: &Layout) -> HashSet<usize> {
        let axes = layout.dims().iter().zip(layout.stride());
        axes.fold([layout.start_offset()].into(), |found, (&dim, &stride)| {
            found.iter().flat_map(|at| (0..dim).map(move |i| at + i * stride)).collect()
        })
    }

    #[test]
    fn agrees_with_listing_the_elements() {
        let mut rng = StdRng::seed_from_u64(1);
        let mut random_layout = || {
            let rank = rng.random_range(0..4);
            let dims: Vec<usize> = (0..rank).map(|_| rng.random_range(0..5)).collect();
            let strides = (0..rank).map(|_| rng.random_range(0..24)).collect();
            Layout::new(dims.into(), strides, rng.random_range(0..24))
        };
        for _ in 0..20_000 {
            let (a, b) = (random_layout(), random_layout());
            let expected = !elements(&a).is_disjoint(&elements(&b));
            assert_eq!(may_overlap(&a, &b), expected, "{a:?} {b:?}");
        }
    }

    #[test]
    fn halves_of_a_large_cache_are_apart() -> candle_core::Result<()> {
        let cache = Layout::contiguous((100_000, 2, 8, 32, 128));
        assert!(!may_overlap(&cache.narrow(1, 0, 1)?, &cache.narrow(1, 1, 1)?));
        assert!(!may_overlap(&cache.narrow(4, 0, 64)?, &cache.narrow(4, 64, 64)?));
        assert!(may_overlap(&cache.narrow(4, 0, 65)?, &cache.narrow(4, 64, 64)?));
        Ok(())
    }
}
