pub struct Policy {
    topic: &'static str,
    /// A word of the question counts when it starts with one of these.
    stems: &'static [&'static str],
    pub text: &'static str,
}

const POLICIES: &[Policy] = &[
    Policy {
        topic: "refunds",
        stems: &["refund", "reimburs", "money"],
        text: "Refunds are available within 30 days of delivery. They go back to the original \
               payment method within 5 business days, and each one needs a person's approval.",
    },
    Policy {
        topic: "returns",
        stems: &["return", "exchang"],
        text: "Unused items can be returned or exchanged within 30 days of delivery. We pay for \
               the return label when the item arrived damaged or was not the one ordered.",
    },
    Policy {
        topic: "shipping",
        stems: &["ship", "deliver", "track"],
        text: "Orders ship within 2 business days and arrive 3 to 7 business days later. A parcel \
               with no tracking update for 10 days counts as lost and is sent again at no cost.",
    },
    Policy {
        topic: "cancellations",
        stems: &["cancel"],
        text: "An order can be cancelled at no cost until it ships. After that it must be returned.",
    },
    Policy {
        topic: "warranty",
        stems: &["warrant", "guarantee", "defect", "broke", "repair"],
        text: "The warranty covers manufacturing defects for 2 years from delivery. It does not \
               cover accidents or normal wear.",
    },
    Policy {
        topic: "privacy",
        stems: &["priva", "data", "delet"],
        text: "Customers may ask for a copy of their data, or for its deletion, at any time. We \
               confirm who is asking and then answer within 30 days.",
    },
];

/// The policy that the most words of the question point to. The first wins a tie.
pub fn best_match(question: &str) -> Option<&'static Policy> {
    let question = question.to_ascii_lowercase();
    let hits = |policy: &Policy| {
        question
            .split(|c: char| !c.is_ascii_alphabetic())
            .filter(|word| policy.stems.iter().any(|stem| word.starts_with(stem)))
            .count()
    };
    POLICIES.iter().rev().filter(|policy| hits(policy) > 0).max_by_key(|policy| hits(policy))
}

pub fn topics() -> String {
    POLICIES.iter().map(|policy| policy.topic).collect::<Vec<_>>().join(", ")
}
