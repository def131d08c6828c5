"""The made-up tickets and people of the benchmarks of whole programs."""

LABELS = ["billing", "shipping", "returns", "account", "technical", "feedback"]

ROUTING = """You route customer support tickets to a team. Answer with the team's name only.
billing: charges, invoices, payment methods and prices
shipping: late, lost or misdelivered parcels
returns: sending an item back, exchanges and damaged goods
account: signing in, passwords and personal details
technical: errors, crashes and features that do not work
feedback: praise, complaints and suggestions"""

TICKETS = [
    "I was charged twice for my March subscription. Please fix this.",
    "My parcel was due last Tuesday and the tracking page has not changed since.",
    "The jacket is too small. Can I exchange it for a large?",
    "I forgot my password and the reset email never arrives.",
    "The app crashes whenever I open the camera on my phone.",
    "Just wanted to say that your new packaging is lovely.",
    "Could you send me an invoice with our VAT number on it?",
    "The courier left my order at the wrong house.",
    "The lamp arrived with a cracked base and I would like to send it back.",
    "How do I change the email address on my profile?",
    "Exporting a report gives error 500 every time.",
    "It would be great if you offered a dark theme.",
    "My card expired. Where do I enter the new one?",
    "Do you deliver to the Canary Islands, and how long does it take?",
    "I ordered blue shoes but got green ones. How do I get a return label?",
    "Someone else seems to have signed in as me last night.",
    "Search has shown no results at all since yesterday's update.",
    "Your agent Maria was very patient with me. Thank you!",
    "Why did my monthly price go up from 9 to 12 dollars?",
    "Only one of the three boxes in my order has arrived.",
    "Is it too late to send back a blender that I bought five weeks ago?",
    "Please delete my profile and all my personal data.",
    "Videos freeze after a few seconds in Firefox.",
    "The new menu is confusing and I liked the old one better.",
    "There is a fee on my statement that I do not recognise.",
    "Can I change the delivery address of an order that has already left?",
    "I posted the headphones back two weeks ago. Have you received them?",
    "I lost my phone and cannot get past two-step verification.",
    "The printer driver fails to install on Windows 11.",
    "You should stock more vegetarian options.",
]

EXTRACTION = "Extract the person's name, age, city and occupation from the text. Answer in JSON."

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 30},
        "occupation": {"type": "string", "maxLength": 30},
    },
    "required": ["name", "age", "city", "occupation"],
    "additionalProperties": False,
}

PEOPLE = [
    "Maria Lopez, 34, works as a nurse in Madrid.",
    "At 58, Tom Baker is still the busiest plumber in Leeds.",
    "Yuki Tanaka moved to Osaka to teach. The teacher has just turned 27.",
    "The prize went to Amara Okafor, a 41-year-old architect from Lagos.",
    "Lars Nilsson (63) drives a bus in Stockholm.",
    "Our new chef, Pierre Martin, is 45 and lives in Lyon.",
    "Priya Sharma is a software engineer in Pune. She is 29.",
    "Chicago lawyer David Cohen, 52, declined to comment.",
    "Elena Rossi, a violinist from Milan, celebrated her 38th birthday on stage.",
    "Ahmed Hassan has been a pharmacist in Cairo for years and is now 47.",
    "Sophie Turner, aged 23, is a student living in Bristol.",
    "In Lisbon we met Carlos Silva, a fisherman of 66.",
    "Anna Kowalski is 31. She is a dentist and her practice is in Warsaw.",
    "Toronto firefighter James Wilson, 36, rescued the cat.",
    "Mei Chen, 44, runs the numbers as an accountant in Singapore.",
    "The photographs are by Olga Petrova, a 55-year-old journalist based in Riga.",
]

PASSAGES = [
    f"The customer wrote: {' '.join(TICKETS[start : start + 3])}\n\nOnce more, word for word.\n\n"
    "The customer wrote:"
    for start in range(0, len(TICKETS), 3)
]
"""Prompts that a small model continues by quoting. In a chat it would answer the tickets instead."""
