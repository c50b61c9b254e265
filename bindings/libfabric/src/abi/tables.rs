//! Function tables.

/// The address of an `extern "C"` function.
pub type Slot = *const ();

/// What the slots hold that the provider has no function for. A C caller clears its own arguments
/// away, and finds an `int` in the low half of the result.
extern "C" fn unsupported() -> isize {
    -(libc::ENOSYS as isize)
}

/// Declares tables, each with an `UNSUPPORTED` to fill the remaining slots from.
macro_rules! tables {
    ($($name:ident { $($slot:ident)* })*) => {
        ucrux_rdma_core_sys::c_types! { $(struct $name { size: usize, $($slot: Slot,)* })* }

        $(impl $name {
            /// A table whose every call fails with `FI_ENOSYS`.
            #[allow(dead_code)]
            pub const UNSUPPORTED: Self =
                Self { size: size_of::<Self>(), $($slot: unsupported as Slot,)* };
        })*
    };
}

tables! {
    fi_ops { close bind control ops_open tostr ops_set }
    fi_ops_fabric { domain passive_ep eq_open wait_open trywait domain2 }
    fi_ops_domain {
        av_open cq_open endpoint scalable_ep cntr_open poll_open stx_ctx srx_ctx query_atomic
        query_collective endpoint2
    }
    fi_ops_mr { reg regv regattr }
    fi_ops_av { insert insertsvc insertsym remove lookup straddr av_set }
    fi_ops_eq { read readerr write sread strerror }
    fi_ops_cq { read readfrom readerr sread sreadfrom signal strerror }
    fi_ops_cntr { read readerr add set wait adderr seterr }
    fi_ops_poll { poll poll_add poll_del }
    fi_ops_ep { cancel getopt setopt tx_ctx rx_ctx rx_size_left tx_size_left }
    fi_ops_cm { setname getname getpeer connect listen accept reject shutdown join }
    fi_ops_msg { recv recvv recvmsg send sendv sendmsg inject senddata injectdata }
    fi_ops_tagged { recv recvv recvmsg send sendv sendmsg inject senddata injectdata }
    fi_ops_rma { read readv readmsg write writev writemsg inject writedata injectdata }
    fi_ops_atomic {
        write writev writemsg inject readwrite readwritev readwritemsg compwrite compwritev
        compwritemsg writevalid readwritevalid compwritevalid
    }
    fi_ops_collective {
        barrier broadcast alltoall allreduce allgather reduce_scatter reduce scatter gather msg
        barrier2
    }
}
