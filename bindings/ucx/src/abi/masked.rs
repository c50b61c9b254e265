//! Structures whose first member says which of the others are there.
//!
//! An older program's is shorter, and the members that are not in the mask are uninitialized. So they
//! are touched one by one, and never through a reference to the whole.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ptr::NonNull};

/// A pointer to one, as C passes it.
#[repr(transparent)]
pub(crate) struct Masked<'a, T>(NonNull<T>, PhantomData<&'a mut T>);

impl<T> Clone for Masked<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Masked<'_, T> {}

impl<'a, T> From<&'a mut T> for Masked<'a, T> {
    #[inline(always)]
    fn from(whole: &'a mut T) -> Self {
        Self(whole.into(), PhantomData)
    }
}

impl<'a, T> Masked<'a, T> {
    /// # Safety
    ///
    /// `T` must have an `M` at `offset`, and the caller's structure too if it `is_there`.
    #[inline(always)]
    pub(super) unsafe fn member<M>(self, offset: usize, is_there: bool) -> Member<'a, M> {
        // SAFETY: the caller vouches for the offset.
        let place = is_there.then(|| unsafe { self.0.byte_add(offset) }.cast());
        Member(place, PhantomData)
    }
}

/// One member, if its bit is in the mask.
pub(crate) struct Member<'a, T>(Option<NonNull<T>>, PhantomData<&'a mut T>);

impl<T> Member<'_, T> {
    pub(crate) fn is_there(&self) -> bool {
        self.0.is_some()
    }

    /// Reads a parameter. Read a handle that the call destroys only once.
    #[inline(always)]
    pub(crate) fn get(self) -> Option<T> {
        // SAFETY: a parameter that is in the mask holds what UCX's manual says.
        self.0.map(|place| unsafe { place.read() })
    }

    /// Answers a query, if this member was asked for.
    #[inline]
    pub(crate) fn set(self, value: T) {
        if let Some(place) = self.0 {
            // SAFETY: the caller's structure has the members that it asks for.
            unsafe { place.write(value) };
        }
    }
}

/// Declares such structures. A member with a bit, after `@` with its number, gets an accessor.
macro_rules! masked {
    ($($name:ident($mask:ident: $bits:ty) {
        $($member:ident: $type:ty $(= $bit:ident @ $number:literal)?,)*
    })*) => {
        $(
            #[repr(C)]
            pub(crate) struct $name {
                pub(crate) $mask: $bits,
                $(pub(crate) $member: $type,)*
            }

            #[allow(unsafe_code)]
            impl<'a> Masked<'a, $name> {
                #[inline(always)]
                pub(crate) fn mask(self) -> $bits {
                    // SAFETY: every version starts with the mask.
                    unsafe { self.member(0, true) }.get().unwrap_or_default()
                }

                $($(
                    #[inline(always)]
                    pub(crate) fn $member(self) -> Member<'a, $type> {
                        let is_there = self.mask() & 1 << $number != 0;
                        // SAFETY: a program sets only the bits of members that it has.
                        unsafe { self.member(offset_of!($name, $member), is_there) }
                    }
                )?)*
            }
        )*

        pub(super) const MASKED_FACTS: &[(&str, u64)] = &[$($(
            $((concat!("VALUE(", stringify!($bit), ")"), 1 << $number),)?
            fact!(offset $name $member),
            fact!(width $name $member $type),
        )*)*];
    };
}

pub(super) use masked;
