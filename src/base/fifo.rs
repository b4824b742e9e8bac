//! A growing queue for the small-message path. Unlike `VecDeque`'s, its push and pop are a mask and are always inlined.

use super::status::Ring;

pub struct Fifo<T> {
    /// Empty, or a power of two long.
    slots: Vec<T>,
    /// The numbers of pops and of pushes.
    head: usize,
    tail: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), head: 0, tail: 0 }
    }
}

impl<T: Default> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == self.head
    }

    #[inline(always)]
    fn slot(&self, number: usize) -> usize {
        number & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        *self.push_slot() = value;
    }

    /// Adds an entry that is to be written in place, and holds a stale value until then. One with a destructor would
    /// otherwise be built on the stack and copied.
    #[inline(always)]
    pub fn push_slot(&mut self) -> &mut T {
        // A loop, so that the compiler knows afterwards that there is a slot.
        while self.is_full() {
            self.grow();
        }
        self.next_slot()
    }

    /// The same, unless the queue would have to grow.
    #[inline(always)]
    pub fn try_push_slot(&mut self) -> Option<&mut T> {
        if self.is_full() { None } else { Some(self.next_slot()) }
    }

    #[inline(always)]
    fn next_slot(&mut self) -> &mut T {
        let slot = self.slot(self.tail);
        self.tail += 1;
        &mut self.slots[slot]
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.len() >= self.slots.len()
    }

    #[cold]
    fn grow(&mut self) {
        let (oldest, len) = (self.slot(self.head).min(self.slots.len()), self.slots.len());
        self.slots.rotate_left(oldest);
        self.slots.resize_with(16.max(2 * len), T::default);
        (self.head, self.tail) = (0, len);
    }

    #[inline(always)]
    pub fn first(&self) -> Option<&T> {
        if self.is_empty() { None } else { self.slots.get(self.slot(self.head)) }
    }

    /// There has to be one. It is out of reach from now on, and dropped when its slot is next used.
    #[inline(always)]
    pub fn drop_first(&mut self) {
        debug_assert!(!self.is_empty());
        self.head += 1;
    }

    /// Shows the oldest `count` entries, which there have to be, and drops them as [`Self::drop_first`] does.
    #[inline(always)]
    pub fn pop_each(&mut self, count: usize, mut show: impl FnMut(&T)) {
        debug_assert!(count <= self.len());
        let (slots, head) = (self.slots.as_slice(), self.head);
        self.head += count;
        if let Some(mask) = slots.len().checked_sub(1) {
            for number in head..head + count {
                show(&slots[number & mask]);
            }
        }
    }

    /// There has to be one.
    pub fn drop_last(&mut self) {
        debug_assert!(!self.is_empty());
        self.tail -= 1;
    }

    /// Since it last grew.
    pub fn pops(&self) -> usize {
        self.head
    }

    /// The fields that say where its counters and slots are.
    #[inline]
    pub fn ring(&self) -> Ring {
        let [head_at, tail_at] = [&raw const self.head, &raw const self.tail].map(|at| at.expose_provenance() as u64);
        let (slots, capacity) = (self.slots.as_ptr().expose_provenance() as u64, self.slots.len() as u64);
        Ring { head_at, tail_at, slots, capacity, stride: size_of::<T>() as u64, ..Ring::default() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (self.head..self.tail).map(|number| &self.slots[self.slot(number)])
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> &mut T {
        assert!(index < self.len());
        let slot = self.slot(self.head + index);
        &mut self.slots[slot]
    }

    /// Moves the entries before it.
    #[inline]
    pub fn remove(&mut self, index: usize) -> T {
        let mut value = std::mem::take(self.get_mut(0));
        (1..=index).for_each(|later| std::mem::swap(&mut value, self.get_mut(later)));
        self.head += 1;
        value
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn keeps_its_order_while_it_wraps_and_grows(steps in vec(proptest::option::weighted(0.35, 0..4_usize), 0..400)) {
            let (mut fifo, mut model) = (Fifo::default(), Vec::new());
            for (number, removal) in steps.into_iter().enumerate() {
                match removal.filter(|&index| index < model.len()) {
                    Some(index) => prop_assert_eq!(fifo.remove(index), model.remove(index)),
                    None => {
                        fifo.push(number);
                        model.push(number);
                    }
                }
                prop_assert!(fifo.iter().eq(&model) && fifo.first() == model.first());
            }
        }
    }
}
