//! Vectors whose length a tensor decides. Where an ordinary `Vec` finds no memory and aborts the
//! process, these return an error.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::Hash;

use crate::error::{Error, Result};

/// Makes room for `more` items.
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    list.try_reserve(more).map_err(|_| {
        let bytes = list.len().saturating_add(more).saturating_mul(size_of::<T>());
        Error::out_of_memory(None, bytes)
    })
}

pub fn reserve_in_map<K: Eq + Hash, V>(map: &mut HashMap<K, V>, more: usize) -> Result<()> {
    let bytes = map.len().saturating_add(more).saturating_mul(size_of::<(K, V)>());
    map.try_reserve(more).map_err(|_| Error::out_of_memory(None, bytes))
}

pub fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    reserve(&mut list, len).map(|()| list)
}

#[inline]
pub fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    reserve(list, 1).map(|()| list.push(item))
}

/// Collects items whose number is known, with one allocation.
pub fn of<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut list = with_capacity(items.len())?;
    list.extend(items);
    Ok(list)
}

pub fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    try_collect(items.into_iter().map(Ok))
}

/// Collects results, and stops at the first error.
pub fn try_collect<T>(mut items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut list = with_capacity(items.size_hint().0)?;
    items.try_for_each(|item| push(&mut list, item?)).map(|()| list)
}

/// Copies the items if they are borrowed, as [`Cow::to_mut`] does.
pub fn to_mut<'a, T: Copy>(items: &'a mut Cow<[T]>) -> Result<&'a mut Vec<T>> {
    if let Cow::Borrowed(borrowed) = *items {
        *items = Cow::Owned(of(borrowed.iter().copied())?);
    }
    Ok(items.to_mut())
}
