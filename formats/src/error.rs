//! The error that a request is answered with, numbered as Tarantool numbers it.

use std::fmt;

/// An error and its causes number at most this many.
pub const CHAIN_MAX: usize = 128;

const CLIENT_ERROR: &str = "ClientError";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Code(pub u32);

impl Code {
    pub const ILLEGAL_PARAMS: Self = Self(1);
    pub const MEMORY_ISSUE: Self = Self(2);
    pub const TUPLE_FOUND: Self = Self(3);
    pub const TUPLE_NOT_FOUND: Self = Self(4);
    pub const UNSUPPORTED: Self = Self(5);
    pub const READONLY: Self = Self(7);
    pub const CREATE_SPACE: Self = Self(9);
    pub const SPACE_EXISTS: Self = Self(10);
    pub const DROP_SPACE: Self = Self(11);
    pub const ALTER_SPACE: Self = Self(12);
    pub const INDEX_TYPE: Self = Self(13);
    pub const MODIFY_INDEX: Self = Self(14);
    pub const LAST_DROP: Self = Self(15);
    pub const DROP_PRIMARY_KEY: Self = Self(17);
    pub const KEY_PART_TYPE: Self = Self(18);
    pub const EXACT_MATCH: Self = Self(19);
    pub const INVALID_MSGPACK: Self = Self(20);
    pub const TUPLE_NOT_ARRAY: Self = Self(22);
    pub const FIELD_TYPE: Self = Self(23);
    pub const INDEX_PART_TYPE_MISMATCH: Self = Self(24);
    pub const UPDATE_SPLICE: Self = Self(25);
    pub const UPDATE_ARG_TYPE: Self = Self(26);
    pub const FORMAT_MISMATCH_INDEX_PART: Self = Self(27);
    pub const UNKNOWN_UPDATE_OP: Self = Self(28);
    pub const UPDATE_FIELD: Self = Self(29);
    pub const KEY_PART_COUNT: Self = Self(31);
    pub const PROC_LUA: Self = Self(32);
    pub const NO_SUCH_PROC: Self = Self(33);
    pub const NO_SUCH_INDEX_ID: Self = Self(35);
    pub const NO_SUCH_SPACE: Self = Self(36);
    pub const NO_SUCH_FIELD_NO: Self = Self(37);
    pub const EXACT_FIELD_COUNT: Self = Self(38);
    pub const FIELD_MISSING: Self = Self(39);
    pub const WAL_IO: Self = Self(40);
    pub const MORE_THAN_ONE_TUPLE: Self = Self(41);
    pub const ACCESS_DENIED: Self = Self(42);
    pub const CREATE_USER: Self = Self(43);
    pub const DROP_USER: Self = Self(44);
    pub const NO_SUCH_USER: Self = Self(45);
    pub const CREDENTIALS_MISMATCH: Self = Self(47);
    pub const UNKNOWN_REQUEST_TYPE: Self = Self(48);
    pub const UNKNOWN_SCHEMA_OBJECT: Self = Self(49);
    pub const CREATE_FUNCTION: Self = Self(50);
    pub const NO_SUCH_FUNCTION: Self = Self(51);
    pub const USER_MAX: Self = Self(56);
    pub const NO_SUCH_ENGINE: Self = Self(57);
    pub const CFG: Self = Self(59);
    pub const SESSION_CLOSED: Self = Self(86);
    pub const MISSING_REQUEST_FIELD: Self = Self(69);
    pub const IDENTIFIER: Self = Self(70);
    pub const DROP_FUNCTION: Self = Self(71);
    pub const ITERATOR_TYPE: Self = Self(72);
    pub const NO_SUCH_ROLE: Self = Self(82);
    pub const CREATE_ROLE: Self = Self(84);
    pub const ROLE_LOOP: Self = Self(87);
    pub const GRANT: Self = Self(88);
    pub const CANT_UPDATE_PRIMARY_KEY: Self = Self(94);
    pub const UPDATE_INTEGER_OVERFLOW: Self = Self(95);
    pub const GUEST_USER_PASSWORD: Self = Self(96);
    pub const FUNCTION_LANGUAGE: Self = Self(100);
    pub const WRONG_INDEX_RECORD: Self = Self(106);
    pub const WRONG_INDEX_PARTS: Self = Self(107);
    pub const WRONG_INDEX_OPTIONS: Self = Self(108);
    pub const WRONG_SCHEMA_VERSION: Self = Self(109);
    pub const TUPLE_TOO_LARGE: Self = Self(110);
    pub const WRONG_SPACE_OPTIONS: Self = Self(111);
    pub const UNSUPPORTED_INDEX_FEATURE: Self = Self(112);
    pub const VIEW_IS_READ_ONLY: Self = Self(113);
    pub const PARTIAL_KEY: Self = Self(136);
    pub const TRUNCATE_SYSTEM_SPACE: Self = Self(137);
    pub const WRONG_SPACE_FORMAT: Self = Self(141);
    pub const CREATE_SEQUENCE: Self = Self(142);
    pub const ALTER_SEQUENCE: Self = Self(143);
    pub const DROP_SEQUENCE: Self = Self(144);
    pub const NO_SUCH_SEQUENCE: Self = Self(145);
    pub const SEQUENCE_OVERFLOW: Self = Self(147);
    pub const SPACE_FIELD_IS_DUPLICATE: Self = Self(149);
    pub const FUNCTION_TX_ACTIVE: Self = Self(30);
    pub const TIMEOUT: Self = Self(78);
    pub const TRANSACTION_CONFLICT: Self = Self(97);
    pub const SUB_STMT_MAX: Self = Self(121);
    pub const COMMIT_IN_SUB_STMT: Self = Self(122);
    pub const ROLLBACK_IN_SUB_STMT: Self = Self(123);
    pub const TRANSACTION_YIELD: Self = Self(154);
    pub const SYNC_QUORUM_TIMEOUT: Self = Self(216);
    pub const UNABLE_TO_PROCESS_IN_STREAM: Self = Self(229);
    pub const UNABLE_TO_PROCESS_OUT_OF_STREAM: Self = Self(230);
    pub const TRANSACTION_TIMEOUT: Self = Self(231);
    pub const NULLABLE_PRIMARY: Self = Self(152);
    pub const NO_SUCH_GROUP: Self = Self(155);
    pub const NO_SUCH_SAVEPOINT: Self = Self(61);
    pub const ACTIVE_TRANSACTION: Self = Self(79);
    pub const NO_TRANSACTION: Self = Self(114);
    pub const NO_SUCH_INDEX_NAME: Self = Self(148);
    pub const NO_SUCH_COLUMN: Self = Self(153);
    pub const SQL_BIND_TYPE: Self = Self(157);
    pub const SQL_BIND_PARAMETER_MAX: Self = Self(158);
    pub const SQL_EXECUTE: Self = Self(159);
    pub const SQL_BIND_NOT_FOUND: Self = Self(161);
    pub const CONSTRAINT_EXISTS: Self = Self(170);
    pub const SQL_TYPE_MISMATCH: Self = Self(171);
    pub const SQL_CANT_RESOLVE_FIELD: Self = Self(176);
    pub const INDEX_EXISTS_IN_SPACE: Self = Self(177);
    pub const INCONSISTENT_TYPES: Self = Self(178);
    pub const SQL_SELECT_WILDCARD: Self = Self(181);
    pub const SQL_STATEMENT_EMPTY: Self = Self(182);
    pub const SQL_KEYWORD_IS_RESERVED: Self = Self(183);
    pub const SQL_SYNTAX: Self = Self(184);
    pub const SQL_UNKNOWN_TOKEN: Self = Self(185);
    pub const SQL_INVALID: Self = Self(186);
    pub const INT_LITERAL_MAX: Self = Self(190);
    pub const SQL_PARSER_LIMIT: Self = Self(191);
    pub const FUNC_WRONG_ARG_COUNT: Self = Self(202);
    pub const SQL_PREPARE: Self = Self(210);
    pub const WRONG_QUERY_ID: Self = Self(211);
    pub const ITERATOR_POSITION: Self = Self(247);
    pub const UPDATE_DECIMAL_OVERFLOW: Self = Self(160);
    pub const NO_SUCH_FIELD_NAME: Self = Self(201);
    pub const UNKNOWN_AUTH_METHOD: Self = Self(249);

    // Inlined, each use would put a `Details` in the frames of recursive callers.
    #[cold]
    #[inline(never)]
    pub fn because(self, message: impl Into<String>) -> Error {
        Details { code: self, message: message.into(), ..Details::default() }.into()
    }
}

/// Boxed, so that a `Result` on the request path stays as small as its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    pub code: Code,
    pub message: String,
    /// Tarantool's class of error, unless that is `ClientError`.
    pub class: Option<String>,
    /// The name that a program gave to an error of the class `CustomError`.
    pub custom_type: Option<String>,
    /// Named facts for programs, such as the `object_name` that access was denied to.
    pub payload: Vec<(String, String)>,
    pub errno: u32,
    /// The file and line of the program that raised it.
    pub place: Option<(String, u32)>,
    pub cause: Option<Error>,
}

impl Details {
    pub fn class(&self) -> &str {
        self.class.as_deref().unwrap_or(CLIENT_ERROR)
    }

    pub fn set_class(&mut self, class: String) {
        self.class = (class != CLIENT_ERROR).then_some(class);
    }
}

impl From<Details> for Error {
    fn from(details: Details) -> Self {
        Self(Box::new(details))
    }
}

impl Error {
    pub fn code(&self) -> Code {
        self.0.code
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn details(&self) -> &Details {
        &self.0
    }

    /// This error, then its cause, and so on.
    pub fn chain(&self) -> impl Iterator<Item = &Details> {
        std::iter::successors(Some(self), |error| error.0.cause.as_ref()).map(Self::details)
    }

    /// Makes each error the cause of the one before it, keeping the first [`CHAIN_MAX`].
    pub fn from_chain(mut chain: Vec<Details>) -> Option<Self> {
        chain.truncate(CHAIN_MAX);
        chain.into_iter().rfold(None, |cause, details| Some(Details { cause, ..details }.into()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.message())
    }
}

impl std::error::Error for Error {}

/// Returns an [`Error`] with the named [`Code`] and a formatted message.
#[macro_export]
macro_rules! refuse {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::Code::$code.because(format!($($message)+)).into())
    };
}
