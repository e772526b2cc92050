//! Memory that many share. Each may hold only so much beside what is still free, so whoever holds most
//! is refused first, and no number of others needs to be known.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::method::Class;

/// Anyone may hold this much, so that a small call gets through whatever others do.
const ALLOWANCE_BYTES: usize = 32 << 10;

pub struct Budget {
    bytes_max: usize,
    bytes: AtomicUsize,
}

pub struct Account {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

/// Gives its bytes back when it is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Budget {
    pub fn new(bytes_max: usize) -> Arc<Self> {
        Arc::new(Self { bytes_max, bytes: AtomicUsize::new(0) })
    }

    pub fn account(self: &Arc<Self>) -> Arc<Account> {
        Arc::new(Account { budget: self.clone(), bytes: AtomicUsize::new(0) })
    }
}

impl Account {
    pub fn charge(self: &Arc<Self>, bytes: usize, class: Class) -> Option<Charge> {
        let mut charge = Charge { account: self.clone(), bytes: 0 };
        charge.grow(bytes, class).then_some(charge)
    }
}

impl Charge {
    /// Returns whether there was room. If not, the charge should be dropped.
    #[must_use]
    pub fn grow(&mut self, bytes: usize, class: Class) -> bool {
        let Account { budget, bytes: own } = &*self.account;
        // What the account holds in its other charges.
        let others = own.fetch_add(bytes, Relaxed) - self.bytes;
        let all = budget.bytes.fetch_add(bytes, Relaxed) + bytes;
        self.bytes += bytes;
        // One account alone can fill a third, a half or four fifths of the budget.
        let share = |free: usize| match class {
            Class::Start | Class::Bulky | Class::Other => free / 2,
            Class::Finish => free,
            Class::Control | Class::Report | Class::TaskPoll => free.saturating_mul(4),
        };
        let fits = budget.bytes_max.checked_sub(all).is_some_and(|free| others <= share(free));
        // What is larger than the whole budget would otherwise be refused for ever.
        let is_alone = self.bytes > budget.bytes_max / 2 && all - self.bytes <= budget.bytes_max / 2;
        fits || others + self.bytes <= ALLOWANCE_BYTES || is_alone
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.bytes.fetch_sub(self.bytes, Relaxed);
        self.account.budget.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn fill(account: &Arc<Account>, bytes: usize, class: Class) -> Vec<Charge> {
        std::iter::from_fn(|| account.charge(bytes, class)).collect()
    }

    #[test]
    fn new_work_is_refused_before_reports_and_a_flood_before_others() {
        let budget = Budget::new(300 * MIB);
        let (flood, quiet) = (budget.account(), budget.account());
        let starts = fill(&flood, MIB, Class::Start);
        let reports = fill(&flood, MIB, Class::Report);
        let others = fill(&quiet, MIB, Class::Start);
        assert_eq!([starts.len(), reports.len(), others.len()], [100, 140, 20]);
        drop((starts, reports, others));
        assert_eq!(budget.bytes.load(Relaxed), 0);
    }

    #[test]
    fn the_smallest_and_the_largest_get_through() {
        let budget = Budget::new(MIB);
        let giants = fill(&budget.account(), 9 * MIB, Class::Start);
        assert_eq!([giants.len(), fill(&budget.account(), 4096, Class::Start).len()], [1, 8]);
    }
}
