//! Keeps the code that clones and drops a handle out of the functions that use it.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// A `T` that is cloned or dropped by one call. Every op makes and drops handles, and with that code inlined the
/// compiler spends a tenth more on this library.
pub struct Outlined<T>(ManuallyDrop<T>);

impl<T> Outlined<T> {
    /// Wraps `value`.
    #[inline]
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }

    /// Unwraps the value.
    #[inline]
    pub fn into_inner(self) -> T {
        // SAFETY: `self` is not dropped, and not used again.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl<T> Drop for Outlined<T> {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

impl<T: Clone> Clone for Outlined<T> {
    #[inline(never)]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Outlined<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Outlined<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn each_value_is_dropped_once() {
        let first = Outlined::new(Rc::new(()));
        let unwrapped = first.clone().into_inner();
        assert_eq!(Rc::strong_count(&unwrapped), 2);
        drop(first);
        assert_eq!(Rc::strong_count(&unwrapped), 1);
    }
}
