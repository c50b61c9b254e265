//! Sets of flags for the public API, which may name no type or trait of another project.

/// Declares a set of named bits, with the usual operations on sets.
#[macro_export]
#[doc(hidden)]
macro_rules! flags {
    (
        $(#[$meta:meta])*
        pub struct $name:ident: $bits:ty {$(
            $(#[$flag_meta:meta])*
            const $flag:ident = $value:expr;
        )+}
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name($bits);

        impl $name {
            $($(#[$flag_meta])* pub const $flag: Self = Self($value);)+

            /// No flag.
            #[inline]
            pub const fn empty() -> Self {
                Self(0)
            }

            /// Every flag of this release. A later one may have more.
            #[inline]
            pub const fn all() -> Self {
                Self($(Self::$flag.0)|+)
            }

            /// The flags as bits, each of which keeps its meaning in later releases.
            #[inline]
            pub const fn bits(self) -> $bits {
                self.0
            }

            /// Undoes [`bits`](Self::bits), unless a bit is unknown.
            #[inline]
            pub const fn from_bits(bits: $bits) -> Option<Self> {
                if Self::all().contains(Self(bits)) { Some(Self(bits)) } else { None }
            }

            /// Undoes [`bits`](Self::bits), leaving unknown bits out.
            #[inline]
            pub const fn from_bits_truncate(bits: $bits) -> Self {
                Self(bits & Self::all().0)
            }

            /// Whether it has no flag.
            #[inline]
            pub const fn is_empty(self) -> bool {
                self.0 == 0
            }

            /// Whether it has every flag of `other`.
            #[inline]
            pub const fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }

            /// Whether it has any flag of `other`.
            #[inline]
            pub const fn intersects(self, other: Self) -> bool {
                self.0 & other.0 != 0
            }

            /// The flags of either: `|`, for constants.
            #[inline]
            #[must_use]
            pub const fn union(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }

            /// The flags of both: `&`, for constants.
            #[inline]
            #[must_use]
            pub const fn intersection(self, other: Self) -> Self {
                Self(self.0 & other.0)
            }

            /// Its flags that `other` lacks: `-`, for constants.
            #[inline]
            #[must_use]
            pub const fn difference(self, other: Self) -> Self {
                Self(self.0 & !other.0)
            }

            /// Adds `flags` if `present`, and otherwise removes them.
            #[inline]
            pub const fn set(&mut self, flags: Self, present: bool) {
                *self = if present { self.union(flags) } else { self.difference(flags) };
            }

            /// Each flag that it has.
            pub fn iter(self) -> impl Iterator<Item = Self> {
                self.named().map(|(_, flag)| flag)
            }

            /// The name of each flag that it has.
            pub fn names(self) -> impl Iterator<Item = &'static str> {
                self.named().map(|(name, _)| name)
            }

            fn named(self) -> impl Iterator<Item = (&'static str, Self)> {
                let all = [$((stringify!($flag), Self::$flag)),+];
                all.into_iter().filter(move |(_, flag)| self.contains(*flag))
            }
        }

        $crate::flags!(@operator $name, union, BitOr::bitor, BitOrAssign::bitor_assign);
        $crate::flags!(@operator $name, intersection, BitAnd::bitand, BitAndAssign::bitand_assign);
        $crate::flags!(@operator $name, difference, Sub::sub, SubAssign::sub_assign);

        /// The union of the sets.
        impl FromIterator<Self> for $name {
            fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
                sets.into_iter().fold(Self::empty(), Self::union)
            }
        }

        impl ::std::fmt::Debug for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                let names = self.names().collect::<Vec<_>>().join(" | ");
                write!(f, "{}({names})", stringify!($name))
            }
        }
    };
    (@operator $name:ident, $method:ident, $Op:ident::$op:ident, $Assign:ident::$assign:ident) => {
        impl ::std::ops::$Op for $name {
            type Output = Self;

            #[inline]
            fn $op(self, other: Self) -> Self {
                self.$method(other)
            }
        }

        impl ::std::ops::$Assign for $name {
            #[inline]
            fn $assign(&mut self, other: Self) {
                *self = self.$method(other);
            }
        }
    };
}
