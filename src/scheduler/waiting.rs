//! The waiting queue: the answers that have no sequence in the cache, oldest first. They are new,
//! or have been preempted.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::answer::Answer;
use super::{AnswerId, RequestId};

#[derive(Default)]
pub(super) struct Waiting {
    answers: BTreeMap<AnswerId, Box<Answer>>,
    unadmitted: usize,
}

impl Waiting {
    pub(super) fn len(&self) -> usize {
        self.answers.len()
    }

    /// The number of requests that have never run. Only they count against `max_waiting`, since one
    /// request with many answers could otherwise fill the queue by being preempted.
    pub(super) fn unadmitted(&self) -> usize {
        self.unadmitted
    }

    /// The oldest answer that is younger than `id`, or the oldest of all.
    pub(super) fn after(&self, id: Option<AnswerId>) -> Option<&Answer> {
        let start = id.map_or(Bound::Unbounded, Bound::Excluded);
        self.answers.range((start, Bound::Unbounded)).next().map(|(_, answer)| &**answer)
    }

    /// The IDs of the request's waiting answers. Followers have no entry of their own, so they are
    /// not listed.
    pub(super) fn of(&self, request: RequestId) -> impl DoubleEndedIterator<Item = AnswerId> {
        self.answers.range(request.answer(0)..=request.answer(usize::MAX)).map(|(&id, _)| id)
    }

    pub(super) fn insert(&mut self, answer: Box<Answer>) {
        self.unadmitted += usize::from(answer.cached_tokens.is_none());
        self.answers.insert(answer.id, answer);
    }

    pub(super) fn remove(&mut self, id: AnswerId) -> Option<Box<Answer>> {
        let answer = self.answers.remove(&id)?;
        self.unadmitted -= usize::from(answer.cached_tokens.is_none());
        Some(answer)
    }
}
