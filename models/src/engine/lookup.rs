//! Drafts from the text so far: what followed its last few tokens before may follow them again.

use candle_core::Result;
use candle_decode::DraftTree;

/// A shorter match is wrong more often than a draft is worth.
const SHORTEST_MATCH: usize = 3;
/// A match is trusted for one token less than its length, so this also bounds a branch.
const LONGEST_MATCH: usize = 12;
pub const MAX_DRAFTS: usize = 14;

/// A tree of at most `depth` levels, and its tokens. It branches where earlier occurrences differ.
pub fn draft(text: &[u32], depth: usize) -> Result<(DraftTree, Vec<u32>)> {
    let match_before = |next: usize| {
        let pairs = text[..next].iter().rev().zip(text.iter().rev()).take(LONGEST_MATCH);
        (pairs.take_while(|(earlier, latest)| earlier == latest).count(), next)
    };
    let mut matches: Vec<_> =
        (0..text.len()).map(match_before).filter(|&(len, _)| len >= SHORTEST_MATCH).collect();
    // The longest first, and of those the latest.
    matches.sort_unstable_by(|a, b| b.cmp(a));

    let mut drafts: Vec<(Option<usize>, u32)> = Vec::new();
    for &(len, next) in matches.iter().take_while(|(len, _)| 2 * len > matches[0].0) {
        let mut parent = None;
        for &token in text[next..].iter().take(depth.min(len - 1)) {
            parent = match drafts.iter().position(|&known| known == (parent, token)) {
                None if drafts.len() == MAX_DRAFTS => break,
                None => {
                    drafts.push((parent, token));
                    Some(drafts.len() - 1)
                }
                known => known,
            };
        }
    }
    let (parents, tokens): (Vec<_>, _) = drafts.into_iter().unzip();
    Ok((DraftTree::new(parents)?, tokens))
}

#[test]
fn a_draft_branches_where_earlier_continuations_differ() -> Result<()> {
    let (tree, drafts) = draft(&[1, 2, 3, 4, 5, 9, 1, 2, 3, 4, 6, 8, 1, 2, 3], 5)?;
    assert_eq!((tree.parents(), &drafts[..]), (&[None, Some(0), Some(0)][..], &[4, 6, 5][..]));
    assert_eq!(draft(&[1, 2, 3, 4, 5, 1, 2, 3], 1)?.1, [4]);
    assert!(draft(&[1, 2, 3, 4, 2, 3], 5)?.1.is_empty());
    Ok(())
}
