//! The shape of a speculative draft.

use candle_core::Result;

use crate::error::Check;

/// Which token each drafted token follows: a chain, or a tree as in Medusa and EAGLE.
///
/// The root is the last token that is not a draft, and is not counted. Drafts are numbered in the
/// order in which they are fed to the model, and a parent comes before its children.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DraftTree {
    parents: Vec<Option<usize>>,
}

impl DraftTree {
    /// Makes a tree from the index of each draft's parent. `None` stands for the root.
    ///
    /// # Errors
    /// If a parent is not an earlier draft, which rules out every cycle.
    ///
    /// ```
    /// use candle_decode::DraftTree;
    ///
    /// // Two guesses at the next token, and one at what follows the first.
    /// assert_eq!(DraftTree::new([None, None, Some(0)])?.len(), 3);
    /// assert!(DraftTree::new([Some(1), Some(0)]).is_err());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn new(parents: impl IntoIterator<Item = Option<usize>>) -> Result<Self> {
        let parents: Vec<_> = parents.into_iter().collect();
        for (draft, parent) in parents.iter().enumerate() {
            Check("DraftTree::new").value(
                parent.is_none_or(|parent| parent < draft),
                format_args!("parents[{draft}]"),
                parent,
                "None, or an earlier draft",
            )?;
        }
        Ok(Self { parents })
    }

    /// Makes a chain of `len` drafts, each of which follows the one before.
    ///
    /// ```
    /// use candle_decode::DraftTree;
    ///
    /// assert_eq!(DraftTree::chain(3), DraftTree::new([None, Some(0), Some(1)])?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn chain(len: usize) -> Self {
        Self { parents: (0..len).map(|draft| draft.checked_sub(1)).collect() }
    }

    /// The index of each draft's parent. `None` stands for the root.
    ///
    /// ```
    /// assert_eq!(candle_decode::DraftTree::chain(2).parents(), [None, Some(0)]);
    /// ```
    pub fn parents(&self) -> &[Option<usize>] {
        &self.parents
    }

    /// The number of drafts.
    ///
    /// ```
    /// assert_eq!(candle_decode::DraftTree::chain(4).len(), 4);
    /// ```
    pub fn len(&self) -> usize {
        self.parents.len()
    }

    /// Whether nothing is drafted, as in the default.
    ///
    /// ```
    /// assert!(candle_decode::DraftTree::default().is_empty());
    /// ```
    pub fn is_empty(&self) -> bool {
        self.parents.is_empty()
    }

    /// The first draft that does not follow the one before it. A chain has none.
    pub(crate) fn first_branch(&self) -> Option<usize> {
        (0..self.len()).find(|&draft| self.parents[draft] != draft.checked_sub(1))
    }
}
