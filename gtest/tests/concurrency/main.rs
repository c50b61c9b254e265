//! Futures, and workers that tasks and threads share.

mod cancelling;
mod dropping;
mod fixture;
mod futures;
mod heap;
mod listening;
mod streams;
mod tasks;
mod threads;

/// Makes a test of each case on each transport. A case takes a context that has only that one.
macro_rules! on_each_transport {
    ($($case:ident),+ $(,)?) => {
        $crate::on_each_transport! { @on loopback, "self", "lo": $($case)+ }
        $crate::on_each_transport! { @on shm, "shm", "lo": $($case)+ }
        $crate::on_each_transport! { @on tcp, "tcp", "lo": $($case)+ }
        $crate::on_each_transport! { @on dc_mlx5, "dc_mlx5", "softnic0:1": $($case)+ }
    };
    (@on $module:ident, $transport:literal, $device:literal: $($case:ident)+) => {
        mod $module {$(
            #[test]
            fn $case() {
                use $crate::fixture::{bounded, context};
                bounded(|| super::$case(&context(&[("TLS", $transport), ("NET_DEVICES", $device)])));
            }
        )+}
    };
}
use on_each_transport;

/// Like [`on_each_transport`], for async cases that need two workers.
macro_rules! between_tokio_workers {
    ($($case:ident),+ $(,)?) => {
        $crate::between_tokio_workers! { @on shm, "shm", "lo": $($case)+ }
        $crate::between_tokio_workers! { @on tcp, "tcp", "lo": $($case)+ }
        $crate::between_tokio_workers! { @on dc_mlx5, "dc_mlx5", "softnic0:1": $($case)+ }
    };
    (@on $module:ident, $transport:literal, $device:literal: $($case:ident)+) => {
        mod $module {$(
            #[test]
            fn $case() {
                use $crate::fixture::{Side, bounded, context, on_threads};
                let context = context(&[("TLS", $transport), ("NET_DEVICES", $device)]);
                bounded(|| on_threads(async move { super::$case(Side::pair(&context).await).await }));
            }
        )+}
    };
}
use between_tokio_workers;
