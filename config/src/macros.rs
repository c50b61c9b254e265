//! The three declarations: a group, a group read under more prefixes, and an enum.

/// Declares a struct of settings. The crate's documentation has an example.
///
/// A setting's name is a prefix and then its field in upper case. Prefixes go from the most
/// specific to the least, and the first is the one printed; `[""]` is no prefix. The doc comment
/// is the description that users see, and the first paragraph of the struct's is its heading.
/// An optional `check` narrows the type, and its `Err` says what is allowed. An optional
/// `for_ucx` narrows it further in `UCX_` variables, for values that suit UCX and would do harm here.
#[macro_export]
macro_rules! settings {
    ($(
        $(#[doc = $group_doc:literal])*
        $vis:vis struct $name:ident in [$($prefix:expr),+ $(,)?] {$(
            $(#[doc = $doc:literal])*
            $field:ident: $ty:ty = $default:expr $(, check = $check:expr)?
                $(, for_ucx = $ucx_check:expr)?;
        )*}
    )+) => {$(
        $(#[doc = $group_doc])*
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        $vis struct $name {$(
            $(#[doc = $doc])*
            $vis $field: $ty,
        )*}

        impl $crate::Settings for $name {
            const GROUP: &'static $crate::Group = &$crate::Group::declare(
                concat!(module_path!(), "::", stringify!($name)),
                concat!($($group_doc, "\n"),*),
                &[$($prefix),+],
                &[$($crate::__private::Setting::new::<$ty>(
                    stringify!($field),
                    $default,
                    concat!($($doc, "\n"),*),
                    |text| {
                        let check = $crate::__check_or_accept!($($check)?);
                        $crate::__private::parse_checked::<$ty>(text, check).map(drop)
                    },
                    |text| {
                        let check = $crate::__check_or_accept!($($ucx_check)?);
                        $crate::__private::parse_checked::<$ty>(text, check).map(drop)
                    },
                )),*],
            );

            fn read_from(
                _reader: &$crate::__private::Reader<'_>,
            ) -> ::std::result::Result<Self, $crate::ConfigError> {
                Ok(Self { $($field: _reader.value(stringify!($field))?),* })
            }
        }
    )+};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __check_or_accept {
    () => {
        |_: &_| Ok(())
    };
    ($check:expr) => {
        const { $check as fn(&_) -> ::std::result::Result<(), &'static str> }
    };
}

/// Declares a wrapper that reads a group under further, more specific prefixes, and may replace
/// defaults. The wrapper dereferences to the group's struct, which is also its field `0`.
///
/// ```
/// # use ucrux_config::Config;
/// ucrux_config::settings! {
///     /// InfiniBand.
///     struct IbSettings in ["IB_"] {
///         /// Work requests in a send queue.
///         tx_queue_len: u32 = "256";
///     }
/// }
/// ucrux_config::inherit! {
///     /// The InfiniBand settings as DC sees them.
///     struct DcIbSettings(IbSettings) in ["DC_MLX5_", "DC_", "RC_"] {
///         tx_queue_len = "128";
///     }
/// }
///
/// assert_eq!(Config::default().read::<DcIbSettings>()?.tx_queue_len, 128);
/// let config = Config::from_vars([("UCX_RC_TX_QUEUE_LEN", "64")])?;
/// assert_eq!(config.read::<DcIbSettings>()?.tx_queue_len, 64);
/// assert_eq!(config.read::<IbSettings>()?.tx_queue_len, 256);
/// # Ok::<(), ucrux_config::ConfigError>(())
/// ```
#[macro_export]
macro_rules! inherit {
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident($parent:ty) in [$($prefix:expr),+ $(,)?] {
            $($field:ident = $default:expr;)*
        }
    )+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug)]
        $vis struct $name($vis $parent);

        impl ::std::ops::Deref for $name {
            type Target = $parent;

            fn deref(&self) -> &$parent {
                &self.0
            }
        }

        impl $crate::Settings for $name {
            const GROUP: &'static $crate::Group = &<$parent as $crate::Settings>::GROUP.inherit(
                concat!(module_path!(), "::", stringify!($name)),
                &[$($prefix),+],
                &[$((stringify!($field), $default)),*],
            );

            fn read_from(
                reader: &$crate::__private::Reader<'_>,
            ) -> ::std::result::Result<Self, $crate::ConfigError> {
                let inherited = <$parent as $crate::Settings>::read_from(reader)?;
                // A default for a field that does not exist fails to compile.
                $(let _ = &inherited.$field;)*
                Ok(Self(inherited))
            }
        }
    )+};
}

/// Declares an enum that is a setting's [`Value`](crate::Value). A variant's first spelling is
/// the one printed, and the rest are aliases. Case is ignored. A spelling after `~` is a choice that
/// only UCX has, and to which this variant comes nearest.
///
/// ```
/// # use ucrux_config::Value;
/// ucrux_config::choices! {
///     /// How initiators are shared.
///     enum Policy {
///         /// The one released last.
///         Dcs = "dcs" | "lifo",
///         /// Any.
///         Random = "rand",
///     }
/// }
///
/// assert_eq!(Policy::parse("LIFO"), Some(Policy::Dcs));
/// assert_eq!(Policy::Dcs.to_string(), "dcs");
/// ```
#[macro_export]
macro_rules! choices {
    ($(
        $(#[$meta:meta])*
        $vis:vis enum $name:ident {$(
            $(#[$variant_meta:meta])*
            $variant:ident = $spelling:literal $(| $alias:literal)* $(~ $near:literal)*
        ),+ $(,)?}
    )+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $vis enum $name {
            $($(#[$variant_meta])* $variant),+
        }

        impl $crate::Value for $name {
            fn parse(text: &str) -> ::std::option::Option<Self> {
                $(if [$spelling $(, $alias)*].iter().any(|s| s.eq_ignore_ascii_case(text)) {
                    return Some(Self::$variant);
                })+
                None
            }

            fn expected() -> ::std::string::String {
                let spellings = [$(concat!($spelling $(, "/", $alias)*)),+];
                format!("one of {}", spellings.join(", "))
            }

            fn nearest(
                _text: &str,
                _: $crate::Allowed<'_>,
            ) -> ::std::option::Option<::std::string::String> {
                $($(if $near.eq_ignore_ascii_case(_text) {
                    return Some($spelling.into());
                })*)+
                None
            }
        }

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $spelling),+
                })
            }
        }
    )+};
}
