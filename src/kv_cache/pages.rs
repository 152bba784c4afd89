//! Which pages are free, and how many sequences own each of the others.

#[derive(Debug)]
pub(super) struct Pages {
    total: usize,
    /// Of each page that has ever been taken. The others follow these, and cost nothing here.
    owners: Vec<usize>,
    returned: Vec<u32>,
}

impl Pages {
    pub(super) fn new(total: usize) -> Self {
        Self { total, owners: Vec::new(), returned: Vec::new() }
    }

    pub(super) fn free(&self) -> usize {
        self.total - self.owners.len() + self.returned.len()
    }

    pub(super) fn owners(&self, page: u32) -> usize {
        self.owners[page as usize]
    }

    /// The free pages, in the order in which [`Self::take`] takes them.
    pub(super) fn upcoming(&self) -> impl Iterator<Item = u32> {
        self.returned.iter().rev().copied().chain(self.owners.len() as u32..self.total as u32)
    }

    /// Gives the first `count` upcoming pages one owner each.
    pub(super) fn take(&mut self, count: usize) {
        let reused = count.min(self.returned.len());
        for page in self.returned.drain(self.returned.len() - reused..) {
            self.owners[page as usize] = 1;
        }
        self.owners.resize(self.owners.len() + count - reused, 1);
    }

    pub(super) fn share(&mut self, page: u32) {
        self.owners[page as usize] += 1;
    }

    pub(super) fn release(&mut self, page: u32) {
        self.owners[page as usize] -= 1;
        if self.owners[page as usize] == 0 {
            self.returned.push(page);
        }
    }
}
