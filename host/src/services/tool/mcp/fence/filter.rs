//! The system calls that reach past namespaces, or into much of the kernel that no server needs.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

/// A child would inherit the session's keyring. With `io_uring` it could open a socket unseen. By taking
/// over the sandbox's first process, it could outlive the host.
const REFUSED: [libc::c_long; 10] = [
    libc::SYS_ptrace,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_io_uring_setup,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
];
/// Others, such as `AF_VSOCK`, lead out of any network namespace.
const FAMILIES: [libc::c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
/// On x86-64, each call has a second number.
const X32: libc::c_long = 0x4000_0000;

/// As bubblewrap's `--seccomp` reads it.
pub fn compiled() -> Result<Vec<u8>, BackendError> {
    let is_not = |family: libc::c_int| {
        SeccompCondition::new(
            0,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Ne,
            family.unsigned_abs().into(),
        )
    };
    let other_family =
        SeccompRule::new(FAMILIES.into_iter().map(is_not).collect::<Result<_, _>>()?)?;
    let calls = REFUSED
        .map(|call| (call, Vec::new()))
        .into_iter()
        .chain([(libc::SYS_socket, vec![other_family])]);
    let rules: BTreeMap<_, _> =
        calls.flat_map(|(call, rules)| [(call | X32, rules.clone()), (call, rules)]).collect();
    let refuse = SeccompAction::Errno(libc::ENOSYS.unsigned_abs());
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refuse,
        std::env::consts::ARCH.try_into()?,
    )?;
    let steps = BpfProgram::try_from(filter)?.into_iter();
    Ok(steps
        .flat_map(|it| [&it.code.to_ne_bytes()[..], &[it.jt, it.jf], &it.k.to_ne_bytes()].concat())
        .collect())
}
