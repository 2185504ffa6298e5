"""The wordings that `trimtab.memory.wording` looks for. `python -m tests.bench.memory` scores a change to them."""

import re

from trimtab.memory.records import DurableKind


def _compile_alternatives(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# Grammar

_DONT = "(?:do not|don.?t)"
_FUNCTION_WORD = (
    r"(?:an?|the|this|that|these|those|there|here|it|its|i|we|you|he|she|they|my|our|your|his|her|their|all|any|some"
    r"|every\w*|each|no|not|now|none|nothing|nobody|one|two|on|in|at|to|of|for|with|by|from|as|if|when|while"
    r"|so|too|such|very|more|and|or"
    r"|but|than|is|was|are|were|has|had|been|will|would|can|could|may|might|should|must|what|which|who|how|why|where)"
)
_NON_IMPERATIVE = (
    r"(?:mind|seen|saw|heard|thought|knew|felt|got|gotten|did|done|made|said|met|ran|came|went|understood|found|good"
    r"|great|happy|glad|nice|fun|ready|again|ever|better|best|worth|same|something|true|false|null|empty|enough|late"
    r"|slow|wrong|sure|gonna|(?!embed)\w{2,}[^e]ed|used|\w{3,}ing|\w+[^suay]s|\w+(?<!p)ly(?<!rely))"
)
# English has too many verbs to list, so an imperative is any word that is not known to be something else.
_VERB = rf"(?!(?:{_FUNCTION_WORD}|{_NON_IMPERATIVE}|always|never)\b(?!-))(?:[a-z][a-z-]+\b|`x`)"
_ADVERBS = r"(?:(?:please|pls|just|also|first|ever|simply|\w+(?<!p)ly(?<!rely)),? ){0,3}"
_NOT_A_SUBJECT = r"(?! (?:is|are|was|were|has|will|would|can|goes|gets|fails|seems)\b)"
_CLAUSE_START = r"(?:^|[,;:(] ?|\s[-\u2013\u2014] |\u2014)(?:(?:and|but|so|then) )?"
_OBLIGATION = r"(?:must|should|shall|have to|has to|need to|needs to|(?:are|is|.re) to)"
_REQUEST = (
    r"(?:(?:want|need|like|expect|ask) you to|(?:sure|remember|try|careful|forget) to|we (?:must|should)|let.?s|please"
    rf"|(?:sure|ensure|important|prefer|rather|ask)(?: that| if| it if)? (?:you|we)|you(?: {_OBLIGATION}|.re to)|pls)"
)
_IMPERATIVE = rf"{_ADVERBS}(?:{_DONT}|always|never|no|only|{_VERB}{_NOT_A_SUBJECT})(?: |$)"
DIRECTIVE = _compile_alternatives(
    rf"{_CLAUSE_START}(?:{_IMPERATIVE}|(?:all|every) \w+(?: \w+)? (?:in|as|on|with)\b)",
    rf"\b(?:{_REQUEST}|{_OBLIGATION}|you (?:can|may|{_DONT}|are)|you.re)\b",
    rf"\bi(?: {_DONT}|.d| would)? (?:want|like|prefer)\b",
    rf"^(?:we|i)(?:.ll| will|.re| are| {_DONT})? (?:only |always |never )?(?:use|using|do|write|go|stick)\b",
    r"^(?:all|every|any|new|each) [\w -]{3,40} (?:uses?|has|have|is|are|includes?|follows?|lives?)\b|^i mean\b",
    r"^(?:we|i)(?:.re|.m| are| am) going to (?:use|do|write)\b",
    r"\b(?:goes|go|belongs?|gets?|needs?|means) \w|\b(?:only|off.limits)\W*$|\bwhen i say\b|^\w+(?: instead of|\W*$)",
)
CLAUSE_END = re.compile(r"[,;:] | [-\u2013\u2014] |\u2014")
CONDITION = re.compile(r"(?:if|when(?:ever)?|(?:every|each|any) ?time|before|after|once|unless)\b[^,]*,", re.IGNORECASE)
# A rule for the agent names one of the two parties, or a step of their work. A requirement on a program seldom does.
COLLABORATION = re.compile(
    r"\b(?:you|your\w*|i|me|my|we|our|ask\w*|commit\w*|push\w*|merg\w+|prs?|branch\w*|run\w*|test\w*|lint\w*|diff|git"
    r"|here|code ?base|repo(?:s|sitory)?\b|project|code|comments?|docs|changelog|dependenc\w+|doubt|unsure"
    r"|possible|answers?)\b|^(?:when|before|after) \w+ing\b",
    re.IGNORECASE,
)

# Markers of duration. Most count only at either end of a clause: "reject dates in the future" has none.

_SESSION = r"(?:session|conversation|chat)"
_WORK_UNIT = r"(?:commit|push|edit|change|task|pr|pull request|merge|release|deploy\w*|response|answer|reply|feature)"
_WORK_PRODUCT = (
    r"(?:(?:all|any|new|your|my|our) )*(?:commits|commit messages|prs|pr \w+|pull requests|branch(?:es| names)|answers"
    r"|replies|(?:code )?comments|docstrings|secrets|migrations|dependencies|code|tests)"
)
_LEADING_PHRASE = r"^(?:in|for|on|when|before|after) (?!the )(?:(?!(?:it|i|you|we|they) )[^\s,]+ ){1,4}"
ALWAYS = _compile_alternatives(
    rf"(?:{_CLAUSE_START}|{_LEADING_PHRASE}){_ADVERBS}"
    rf"(?:always|never(?:,? ever| again)?|{_DONT}(?: you)? ever) {_ADVERBS}{_VERB}",
    r"^(?:always|never) (?:\d+ |more than \d|\w+_\w+ )",
    rf"\b{_REQUEST} (?:always|never|not ever) {_ADVERBS}(?!get |see |reach |end up |have to ){_VERB}",
    r"\byou(?:.re| are) never (?:allowed|to|supposed)\b|\byou always (?:need|have) to\b(?= (?:ask|run|use|check))",
    rf"\byou(?:.ll| will| may| can) never {_VERB}(?<!guess)(?<!believe)(?<!know)(?<!see)(?<!get)(?<!be)(?<!find)",
    rf"\b{_OBLIGATION} (?:always|never)\b.*\bin (?:this|our) (?:project|repo(?:s|sitory)?\b|code ?base)\b",
    r"\b(?:must|should) (?:always|never) be (?:committed|pushed|merged|checked in|edited|modified|touched|reviewed)\b",
    rf"\bi (?:always|never|{_DONT} ever) (?:want(?! to (?!see))|prefer|expect)\b",
    r"^(?:under no circumstances|at no (?:point|time) (?:should|may|must) you)\b|\bunder (?:no|any) circumstances?\W*$",
    rf"^(?:{_DONT}|no|never|you.re not|you are not|i {_DONT} want)\b.*\bever(?: again)?\W*$",
    rf"^{_VERB}(?!.*(?:\b(?:to|as|is)\W|[:=]|--[\w-]+ )\W*always)"
    r".*(?: always|, every (?:single )?time|, no exceptions)\W*$",
    rf"^{_DONT}(?: \w+)?,? ever,",
    r"\b(?:appreciate it|like it|love it|be great|be nice) if you (?:could )?(?:always|never) \w",
    rf"^(?:{_VERB}|{_DONT}) .* (?:and|but) (?:always|never) (?:run|ask|commit|push|tell|keep|touch|edit)\b",
    rf"^{_WORK_PRODUCT}(?: in (?:this|our) \w+| here)? {_OBLIGATION} (?:always|never)\b",
)
FROM_NOW_ON = _compile_alternatives(
    r"(?<!minutes )(?<!hours )(?<!days )\bfrom (?:now|here|today|this point) (?:on(?:wards?| out| in)?|forward)\b",
    r"(?<!keeps )(?<!keep )(?<!is )\b(?:going|moving) forwards?\b"
    r"(?! (?:with|to)\b|,? let.?s (?:fix|start|look|focus|move|get))",
    rf"{_CLAUSE_START}(?:in|for) (?:the )?future\b(?!,? (?:we|i|it|this)(?:.ll| will| want| plan| may| could| need))",
    r"(?<!is )(?<!are )(?<!be )(?<!s )(?<!date )\bin (?:the )?future\W*$|\bevery time after\b",
    r"^(?:starting|effective|as of) (?:from )?(?:today|now|immediately)\b|^(?:from now|for next time)\b",
    r"\b(?:in|for|on|across|to) (?:all|any|every) (?:of )?(?:(?:our|my|your) )?(?:future|later|subsequent) \w+",
    r"\b(?:in|for|to) (?:all|any|every)(?:thing)? (?:\w+ ){0,2}you (?:ever )?(?:write|generate|create|open)\b",
    r"\b(?:this|now) and (?:in |for )?(?:all|any|every) (?:future|other|later|subsequent) \w+",
    r"\b(?:until|unless) i (?:say|tell you) otherwise\b|\bas (?:standard practice|a standing \w+)\b",
    r"\bhenceforth\b|^hereafter\b|^next time,? and\b|, (?:permanently|for good|forever)\W*$",
    r"^(?:in|for) future \w+|\b(?:in|for|across) (?:all|any|every) (?:of )?(?:my|our) (?:projects|repos)\b",
)
EACH_TIME = _compile_alternatives(
    r"\b(?:whenever|(?:every|each|any) ?(?:single )?time) (?:that )?"
    r"(?:(?:you|we)\b(?!(?:.re| are) (?:ready|done|finished)\b(?! with (?:an?|each|any) )| get (?:a|to)\b| can\W"
    r"| finish(?:,| this| that| it)| have (?:a|time)| want\W| like\W)"
    r"|i (?:ask|say|paste|give|send|tell|share|mention|request)|(?!you)[^,]*,.*\b(?:me|ask)\b)",
    r"(?:^|^(?:remember to|make sure|be sure|run|commit|push|update|lint|format|ask|check|test|rebase)\b.* )"
    rf"(?:before|after|with|at the (?:start|end) of) (?:each|every|any) (?:\w+ )?(?:{_WORK_UNIT}|{_SESSION})\b",
)
# These say so in as many words, whatever the mood of the rest.
REQUEST_TO_REMEMBER = _compile_alternatives(
    rf"{_CLAUSE_START}(?:please |pls |always |(?:can|could) you |i(?:.d| would)? \w+ you to )*(?:remember|memori[sz]e)"
    r"(?:(?: this| that)?(?: \w+){0,4}:|,| ?[-—] | that (?!\w+ (?:from|we|you|i|where|when)\b)"
    r"| (?:i|we|my|our)\b| (?:that )?(?:this|the) (?:project|repo)\b"
    r"| (?:this|that|it)(?: for .*| going forward| please)?\W*$| for | the (?:[\w-]+ ){1,3}(?:is|are|lives|runs)\b)",
    r"\b(?:save|add|store|put|commit|write|keep) (?:this |that |it )?(?:to|in|into) "
    r"(?:(?:your |long.term )+memory\b|memory(?::| that\b| [-—] ))|\b(?:save|commit) (?:this|that) to memory\W*$",
    r"^(?:update your memory|(?:just )?for future reference|never forget|permanently stop)\b",
    r"\bpermanent(?:ly)? (?:note|remember)\b",
    r"\b(?:note|mind|thing|tip|reminder|this|know)(?: that| this)? for (?:the future|future \w+|later:|next time)",
    rf"\b(?:in|for|to|across) (?:(?:all|any|every|our|my) )*(?:future|later) {_SESSION}s?\b",
    rf"\b(?:applies to|goes for|holds for|remember .* (?:in|for|across)) (?:every|all) (?:of )?(?:our |my )?"
    rf"(?:{_SESSION}|project|repo)",
    r"(?:^|\b(?:as|is|.s) )(?:an? |one |some |my |new )*(?:standing|permanent|general|house|ground|hard) "
    r"(?:rule|instruction|order|preference|policy)",
    r"^(?:a |one )?(?:(?:new |project |team |repo )?rule(?: of thumb| for [\w ]+)?|(?:new|project|team) policy):",
    r"^(?:my|our|the) rule (?:here )?is(?: that you|:)|\b(?:a|the) rule (?:from now on|going forward)\b",
    r"^(?:(?:save|store|record) this(?: \w+){0,3}|write this down|to remember|permanent\w*(?: \w+)?):",
    r"\b(?:keep|bear|hold) (?:this |that |it )?in mind (?:from now on|going forward|in (?:the )?future|for later)\b",
    r"^(?:for|in) (?:the )?future(?: reference)?[,:] (?:my|our|the [\w -]+ (?:is|are|lives?))\b",
    r"\bmake (?:it|this|that) (?:an?|your|our) (?:standing |permanent |general )?(?:rule|habit|policy|convention)",
    r"^(?:as a rule|get in(?:to)? the habit|make a habit)\b",
    r"\b(?:for|in) all (?:future|later) work\b|\bin mind (?:for (?:any|every|all)|permanently|always|forever)",
    r"\bnow (?:and|or) (?:always|forever|in (?:the )?future|going forward)\b",
    r"^(?:something|(?:one|a) thing) to (?:always )?remember\b",
    rf"^(?:all |any )?future \w+(?: \w+)? {_OBLIGATION}\b|^always keep in mind\b|^as a matter of policy\b",
    rf"^(?:in|for) (?:every|each|all)(?: of our| our| new)? (?:{_SESSION}|project|repo)s?,",
)
OTHER_LANGUAGE_RULE = _compile_alternatives(
    r"\b(?:ab (?:jetzt|sofort)|von (?:nun|jetzt) an|in zukunft|(?:zu)?künftig|merke? dir)\b",
    r"^(?:bitte |(?:benutze?|verwende|nutze|schreibe?|antworte|führe|frage?|mache?|committe|pushe) )(?:\w+ ){0,3}"
    r"(?:immer|nie|niemals)\b|^(?:immer|niemals|nie) .*(?:en|ern)\W*$",
    r"\b(?:voortaan|vanaf nu|od teraz|zapamiętaj|bundan sonra|från och med nu|відтепер)\b",
    r"\b(?:désormais|dorénavant|à partir de maintenant|à l.avenir|souviens-toi|retiens que)\b",
    r"^(?:utilise|écris|réponds|lance|fais|ajoute|demande)z?(?:-moi)? toujours\b|^(?:ne |n.)[\w-]+ jamais\b",
    r"\b(?:a partir de (?:ahora|agora)|de ahora en adelante|de agora em diante|daqui (?:pra|para) frente)\b",
    r"^(?:recuerda|lembre-se|ricorda(?:ti)?)(?: sempre| siempre)? (?:de )?(?:que|che)\b|\bd.ora in (?:poi|avanti)\b",
    r"^(?:siempre|sempre) (?:usa|use|escribe|escreva|responde|responda|ejecuta|rode|haz|faça)\b|^non \w+re mai\b",
    r"^(?:por favor,? )?(?:usa|use|escribe|escreva|scrivi|responde|responda|rispondi|ejecuta|esegui) "
    r"(?:siempre|sempre)\b",
    r"^nunca (?:uses?|hagas|faça|subas|borres|modifiques?|toques|edites?|escribas)\b",
    r"\b(?:отныне|впредь|с этого момента|запомни(?:те)?)\b|^(?:всегда|никогда не) \w+(?:й|и|ь|йте|ите)\b",
    r"^请?(?:(?:总是|始终|永远)(?:不要|别|用|使用|先|在)|(?:以后|今后).*(?:都|要|请|别|用)|记住)|从现在(?:开始|起)",
    r"(?:今後|これから)は.*(?:ください|して|こと)|覚えておいて",
    r"(?:常に|必ず|いつも).*(?:ください|すること)|(?:앞으로|항상).*(?:줘|세요|마)|기억해",
)

# What a sentence with such a marker may still be

QUESTION = _compile_alternatives(
    r"[?\uff1f]\W*$|^(?:why|how|what|where|which|is|are|does|did|would|should)\b|\bwhat should\b"
)
CONTRASTED_CLAUSE = re.compile(r"^.* but (?=in (?:the )?future|from now on|going forward)", re.IGNORECASE)
TEMPORARY = _compile_alternatives(
    r"\b(?:for now|right now|this (?:time|once|week|sprint|afternoon|morning)|yet|tonight)\b",
    r"\bfor the (?:moment|time being|rest|remainder|duration|next \w+)\b",
    r"(?<!starting )(?<!from )(?<!as of )\btoday|\btemporar(?:ily|y[:,])",
    rf"\b(?:for|in|during|on|throughout) (?:just )?(?:this|the current) (?:{_SESSION}|{_WORK_UNIT}|one|ticket|branch"
    r"|thread|refactor\w*|migration|exercise|demo|step|run|review|interview|game)\b(?!,? (?:and|or) )",
    r"^(?:while|until|during)\b|\bwhile (?:we|i|you).{0,4} (?:debug|work|fix|test|investigat)\w* (?:on )?this",
    r"\buntil (?:further|tomorrow|next|then|the end|we.re done|\w+day)",
)
UNCERTAIN = _compile_alternatives(
    r"\b(?:maybe|perhaps|might|probably|i (?:think|guess|wonder|suppose)|what if|hypothetically)\b",
    r"\b(?:according to|used to|need to decide|should (?:improve|get better|be fine))\b",
    r"(?<!\bi )(?<!\byou )\b(?:says?|said|wrote|(?:told|tells|telling) (?:me|us)|claims?)"
    r"(?:[:,]| (?:to |that )?(?:always|never))",
    r", (?:said|says|wrote) \w+\W*$",
    r"^(?:pretend|imagine|suppose|act as|role.?play|dear)\b",
)
_LASTING_NOUN = r"(?:project|repo(?:s|sitory)?\b|monorepo|code ?base|machine|laptop|box|team|company|workspace|app|way)"
CONTEXT_DEPENDENT = _compile_alternatives(
    rf"\b(?:this|these|those) (?!(?:{_LASTING_NOUN}|{_FUNCTION_WORD}|applies|goes|point|down)\b)\w+\b(?!.*[:(] ?\S)",
    r"^(?!if |when)(?:.* )?(?:use|with|do|using|doing|prefer|like|to|of) "
    r"(?:it|this|that|them|option \w+|the (?:first|second|other|latter|former))"
    r"(?: one| way| approach| version)?(?: again| from now on| going forward)?\W*$|\bthat one\b",
    r"\b(?:in|from|to|on) that \w+\W*$|\bthe same way\W*$|^(?:always|never) \w+ (?:this|that)\W*$",
    r"^(?:remember|save|keep|commit|note|put|add) (?:this|that|it) (?:for|to|in|going|from)\b(?:(?!that )[\w -])*\W*$",
    r"\bline \d|\b(?:above|earlier)\W*$|\byour (?:suggestion|idea|proposal)\b",
    r"^always\b(?:(?!\bwait\b).)*\buntil\b",
    r"^remember\b.*\b(?:i (?:asked|told) you|(?:we|you|i) (?:just|already) \w+ed)\b",
    r"^remember\b.*\b(?:this is|(?:is|are) (?:still \w+ing|failing|broken)|ha(?:ve|s)n.t|by \d|deadline)\b",
    rf"^remember(?:, (?:{_DONT}|only)|\b.*\b(?:(?:we|you) (?:still )?need to|the (?:function|method|input|bug)))\b",
)
# A requirement on the program that is being written, as opposed to a rule for the agent.
PROGRAM_BEHAVIOR = _compile_alternatives(
    r"^(?:write|create|implement|build|add|fix|change|update|refactor|draft|generate|make (?:the|an?)) (?:an?|the|it)\b"
    r"(?!.*\b(?:you|from now on|future|forward|whenever|time|every|each)\b)",
    r"\b(?:the|a|each|every) (?:user|customer|visitor|client|caller)s? (?:click|submit|log|open|type|select|enter)",
    r"\b(?:it|the (?:[\w-]+ ){0,2}(?:function|method|endpoint|button|page|form|modal|handler|script|bot|app|field|job))"
    r" (?:should|must|will|needs to)\b",
    r"^(?=.*(?:\w_\w|\(\)|\bhere\b)).*\b(?:always|never) (?:return|raise|throw)\b",
)
PROGRAM_ACTION = re.compile(
    r"(?:always|never) (?:show|display|hide|render|redirect|return|open|close) the\b", re.IGNORECASE
)
# The sentences after one of these are about the present task, or are the text that it refers to.
TASK_SCOPE = _compile_alternatives(
    rf"\b(?:for|during) (?:the rest of )?this (?:task|one|{_SESSION})\b|^pretend\b",
    r"\bthis (?:warning|message|text|sentence|mean)\b|\b(?:prints?|says?|has|add) this(?: to \S+)?\W*$",
)
CHANGE_REQUEST = re.compile(
    r"(?:(?:can|could) you )?(?:(?:add|fix|refactor|change|update|rewrite|port|migrate|convert|optimi[sz]e|clean up) "
    rf"|{_VERB} (?:the|this|these|my|our) )",
    re.IGNORECASE,
)
EDIT_LIMIT = _compile_alternatives(
    r"^never (?:modify|touch|change|edit|remove|delete|break|rename) (?:the|any)\b",
    r"^(?:always|never) (?:return|raise|throw)\b|\bafter each\b",
)
# These set a rule apart from the request before it.
WIDER_SCOPE = _compile_alternatives(
    r"^(?:(?:and|oh),? )?(?:also|btw|by the way|in general|one more thing)\b|^oh\b|\b(?:here|ever|again)\b",
    rf"\b(?:this|our) {_LASTING_NOUN}\b|\b(?:commit\w*|push\w*|merg\w+|prs?|when(?:ever)? you|before you|by hand)\b",
)
CREATION_REQUEST = re.compile(
    r"(?:(?:can|could) you )?(?:(?:write|create|implement|build|draft|generate|design) (?:me )?(?:an?|the)|give me)\b",
    re.IGNORECASE,
)

HINT = _compile_alternatives(
    rf"^(?:always|never) {_VERB}|\b(?:before|after) (?:each|every) {_WORK_UNIT}\b",
    rf"\b{_OBLIGATION} (?:always|never)\b",
    rf"^we (?:{_DONT} |never |always |only |usually )?(?:use|deploy|target|support)\b",
    r"^we (?:always|never) (?!\w+ed\b|got|had)|^(?:i|we) (?:usually|normally|generally|tend to|hate|dislike)\b",
    rf"^(?:i|we)(?:.d rather| {_DONT} like)\b|^(?:prefer|avoid|only (?:ever )?use|stick (?:to|with))\b",
    rf"^(?:next time|in general|by default|as a rule),? {_ADVERBS}(?:{_DONT}|{_VERB}{_NOT_A_SUBJECT})",
    r"\b(?:you|we|i|rule)\b.*\b(?:no longer|any ?more)\b|^you (?:can|may) .* (?:again|after all)\W*$",
    r"^our (?:convention|policy|rule|style)\b|^(?:ask|check with|tell) me (?:first )?before\b",
    r"\bunless i (?:ask|say|tell)\b",
    rf"^(?:in|for) (?:this|our) {_LASTING_NOUN}\b|^(?:{_DONT}|no|use)\b.*\bin (?:this|our) {_LASTING_NOUN}\b",
    rf"^{_DONT} use\b|^(?:stop|quit) (?!\w*thing)\w+ing \w|^no more \w",
    r"^use\b.{3,80}(?:, (?:not|never)| instead of| rather than) ",
    rf"^(?:{_WORK_PRODUCT}|every [\w -]{{3,40}}) {_OBLIGATION}\b",
    r"\b(?:invariant|rule|convention) (?:is )?that .*\b(?:must|should)\b",
)
KIND_PATTERNS: dict[DurableKind, re.Pattern[str]] = {
    "preference": _compile_alternatives(r"\b(?:i|we)(?: really| generally| strongly| much| always)? prefer\b"),
    "decision": _compile_alternatives(
        r"^(?:i|we)(?:'ve| have)? (?:decided|agreed|settled on|chose|standardi[sz]ed|(?:switched|moved|migrated) to)\b",
        r"^we(?:'re| are) going with\b|^we(?:'ll| will) (?:use|go with|stick with)\b|^(?:the )?decision(?::| is\b)",
        r"^let.?s (?:stick with|switch to)\b|^let.?s use\b.*\b(?:for|as) \w",
    ),
    "fact": _compile_alternatives(
        r"^(?:keep in mind|for the record)(?: that|[:,]) |^my (?:name|time ?zone) is\b|^this (?:project|repo) uses\b",
        r"^(?:our|the (?:staging|production|prod))(?: [\w-]+){1,3} (?:is (?:at|on|in|called)|lives|runs on|uses)\b",
    ),
}
_RULE_NOUN = r"(?:rule|instruction|decision|preference|policy|requirement)"
NAMED_RULE = re.compile(_RULE_NOUN, re.IGNORECASE)
_WITHDRAWAL = r"(?:forget|drop|scrap|disregard|remove|delete|cancel|retire|revoke|take back|scratch|ditch|withdraw)"
# "Delete the firewall rule" and "Drop the retry policy" are tasks.
_CONFIGURATION_CHANGE = r"(?:remove|delete|drop|revoke|cancel) \w+ (?:\S+ ){1,4}(?:rule|policy|requirement)\b(?! about)"
RETRACTION = _compile_alternatives(
    rf"{_CLAUSE_START}(?:i |you can )?(?:{_WITHDRAWAL}|ignore) (?:about )?what i (?:said|told you)",
    rf"{_CLAUSE_START}(?:you can |let.?s )?(?!{_CONFIGURATION_CHANGE}){_WITHDRAWAL} (?:about )?(?:the|my|that) "
    rf"(?:\S+ ){{0,4}}{_RULE_NOUN}(?: (?:about|on|that|to)\b|\W*$|,)",
    rf", (?:so |you can )?{_WITHDRAWAL} (?:that|the) {_RULE_NOUN}\W*$",
    rf"\b(?:{_RULE_NOUN}|limit|ban|what i said)\b.*\b(?:no longer applies|doesn.t apply any ?more)\b",
    rf"^(?:the|my|that) .*\b{_RULE_NOUN}\b.* (?:is|has been) "
    r"(?:gone|lifted|cancell?ed|obsolete|dropped|revoked|void)\b",
)
REVOCATION = _compile_alternatives(
    rf"{_CLAUSE_START}(?:you|we|i)(?:.m|.re| am| are)? no longer\b|\bstop \w+ing\b.*\b(?:permanently|for good)\b",
    rf"{_CLAUSE_START}(?:(?:you|we|i) )?(?:{_DONT}|(?:there is )?no need)\b.*\bany ?(?:more|longer)\b",
)
