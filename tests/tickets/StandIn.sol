// SPDX-License-Identifier: UNLICENSED
// A stand-in for Livepeer's contracts and Chainlink's feed, with the calls that the gateway makes.
// Functions that start with `set` are the tests' levers, open to anyone.
pragma solidity 0.8.30;

contract Controller {
    bool public paused;
    mapping(bytes32 => address) public getContract;

    constructor() {
        Rounds rounds = new Rounds();
        Bonding bonding = new Bonding();
        getContract[keccak256("RoundsManager")] = address(rounds);
        getContract[keccak256("BondingManager")] = address(bonding);
        getContract[keccak256("TicketBroker")] = address(new Broker(this, rounds, bonding));
        getContract[keccak256("Feed")] = address(new Feed());
    }

    function setPaused(bool value) external {
        paused = value;
    }
}

contract Rounds {
    uint256 public currentRound = 100;
    uint256 public lastInitializedRound;
    uint256 public roundLength = 6377;
    uint256 public currentRoundStartBlock = block.number;
    mapping(uint256 => bytes32) public blockHashForRound;

    constructor() {
        initializeRound();
    }

    function initializeRound() public {
        require(!currentRoundInitialized(), "round already initialized");
        lastInitializedRound = currentRound;
        blockHashForRound[currentRound] = blockhash(block.number - 1);
    }

    function currentRoundInitialized() public view returns (bool) {
        return lastInitializedRound == currentRound;
    }

    function setRoundsAhead(uint256 count) external {
        currentRound += count;
        if (count > 0) currentRoundStartBlock = block.number;
    }

    function blockNum() external view returns (uint256) {
        return block.number;
    }

    function setBlocksLeft(uint256 count) external {
        roundLength = block.number + count - currentRoundStartBlock;
    }

    function setHashToZero() external {
        blockHashForRound[lastInitializedRound] = 0;
    }
}

contract Bonding {
    uint256 public constant getTranscoderPoolSize = 100;
    mapping(address => bool) private inactive;
    mapping(address => bool) private unregistered;
    mapping(address => uint256) private fees;

    function isActiveTranscoder(address who) external view returns (bool) {
        return !inactive[who];
    }

    function isRegisteredTranscoder(address who) public view returns (bool) {
        return !unregistered[who];
    }

    function pendingFees(address who, uint256) external view returns (uint256) {
        return fees[who];
    }

    function credit(address who) external payable {
        require(isRegisteredTranscoder(who), "transcoder must be registered");
        fees[who] += msg.value;
    }

    function withdrawFees(address payable payee, uint256 amount) external {
        require(amount <= fees[msg.sender], "insufficient fees to withdraw");
        fees[msg.sender] -= amount;
        payee.transfer(amount);
    }

    function setActive(address who, bool active) external {
        inactive[who] = !active;
    }

    function setRegistered(address who, bool registered) external {
        unregistered[who] = !registered;
    }
}

contract Broker {
    struct Ticket {
        address recipient;
        address sender;
        uint256 faceValue;
        uint256 winProb;
        uint256 senderNonce;
        bytes32 recipientRandHash;
        bytes auxData;
    }

    struct Payer {
        uint256 deposit;
        uint256 withdrawRound;
        uint256 reserve;
        mapping(uint256 => uint256) claimedIn;
        mapping(uint256 => mapping(address => uint256)) claimedBy;
    }

    event ReserveClaimed(address indexed reserveHolder, address claimant, uint256 amount);
    event WinningTicketTransfer(address indexed sender, address indexed recipient, uint256 amount);
    event WinningTicketRedeemed(
        address indexed sender,
        address indexed recipient,
        uint256 faceValue,
        uint256 winProb,
        uint256 senderNonce,
        uint256 recipientRand,
        bytes auxData
    );

    uint256 private constant MAX_S =
        0x7fffffffffffffffffffffffffffffff5d576e7357a4501ddfe92f46681b20a0;
    uint256 public constant unlockPeriod = 2;
    uint256 public ticketValidityPeriod = 2;
    mapping(bytes32 => bool) public usedTickets;
    mapping(address => Payer) private payers;
    Controller private controller;
    Rounds private rounds;
    Bonding private bonding;

    constructor(Controller controller_, Rounds rounds_, Bonding bonding_) {
        (controller, rounds, bonding) = (controller_, rounds_, bonding_);
    }

    modifier running() {
        require(!controller.paused(), "system is paused");
        _;
    }

    function getSenderInfo(address who) external view returns (uint256, uint256, uint256, uint256) {
        Payer storage p = payers[who];
        return (p.deposit, p.withdrawRound, p.reserve, p.claimedIn[rounds.currentRound()]);
    }

    function claimableReserve(address who, address recipient) public view returns (uint256) {
        if (!bonding.isActiveTranscoder(recipient)) return 0;
        Payer storage p = payers[who];
        uint256 round = rounds.currentRound();
        uint256 share = (p.reserve + p.claimedIn[round]) / bonding.getTranscoderPoolSize();
        return share - p.claimedBy[round][recipient];
    }

    function fundDepositAndReserve(uint256 deposit, uint256 reserve) external payable running {
        require(msg.value == deposit + reserve, "value is not the sum of deposit and reserve");
        Payer storage p = payers[msg.sender];
        p.deposit += deposit;
        p.reserve += reserve;
        p.withdrawRound = 0;
    }

    function unlock() external running {
        Payer storage p = payers[msg.sender];
        require(p.deposit + p.reserve > 0, "sender deposit and reserve are zero");
        require(p.withdrawRound == 0, "unlock already initiated");
        p.withdrawRound = rounds.currentRound() + unlockPeriod;
    }

    function cancelUnlock() external running {
        require(payers[msg.sender].withdrawRound > 0, "no unlock request in progress");
        payers[msg.sender].withdrawRound = 0;
    }

    function withdraw() external running {
        Payer storage p = payers[msg.sender];
        uint256 amount = p.deposit + p.reserve;
        require(amount > 0, "sender deposit and reserve are zero");
        require(p.withdrawRound > 0, "no unlock request in progress");
        require(p.withdrawRound <= rounds.currentRound(), "account is locked");
        (p.deposit, p.reserve) = (0, 0);
        payable(msg.sender).transfer(amount);
    }

    function redeemWinningTicket(Ticket calldata t, bytes calldata sig, uint256 rand)
        external
        running
    {
        require(rounds.currentRoundInitialized(), "current round is not initialized");
        require(t.recipient != address(0), "ticket recipient is null address");
        require(t.sender != address(0), "ticket sender is null address");
        checkRound(t.auxData);
        require(
            keccak256(abi.encodePacked(rand)) == t.recipientRandHash,
            "recipientRand does not match recipientRandHash"
        );
        bytes32 hash = hashOf(t);
        require(!usedTickets[hash], "ticket is used");
        require(signerOf(hash, sig) == t.sender, "invalid signature over ticket hash");
        require(uint256(keccak256(abi.encodePacked(sig, rand))) < t.winProb, "ticket did not win");
        usedTickets[hash] = true;
        pay(t);
        announce(t, rand);
    }

    function batch(bytes[] calldata calls) external {
        for (uint256 i = 0; i < calls.length; i++) {
            (bool succeeded,) = address(this).call(calls[i]);
            require(succeeded);
        }
    }

    function setFunds(address who, uint256 deposit, uint256 reserve) external {
        (payers[who].deposit, payers[who].reserve) = (deposit, reserve);
    }

    function setValidity(uint256 count) external {
        ticketValidityPeriod = count;
    }

    function checkRound(bytes calldata auxData) private view {
        require(auxData.length == 64, "invalid length for ticket auxData: must be 64 bytes");
        (uint256 created, bytes32 claimed) = abi.decode(auxData, (uint256, bytes32));
        bytes32 stored = rounds.blockHashForRound(created);
        require(stored != 0, "ticket creationRound does not have a block hash");
        require(stored == claimed, "ticket creationRoundBlockHash invalid for creationRound");
        require(created + ticketValidityPeriod > rounds.currentRound(), "ticket is expired");
    }

    function hashOf(Ticket calldata t) private pure returns (bytes32) {
        bytes memory head = abi.encodePacked(t.recipient, t.sender, t.faceValue, t.winProb);
        return keccak256(abi.encodePacked(head, t.senderNonce, t.recipientRandHash, t.auxData));
    }

    function signerOf(bytes32 hash, bytes calldata sig) private pure returns (address) {
        require(sig.length == 65, "INVALID_SIGNATURE_LENGTH");
        (bytes32 r, bytes32 s, uint8 v) = (bytes32(sig[:32]), bytes32(sig[32:64]), uint8(sig[64]));
        require(uint256(s) <= MAX_S, "ECDSA: invalid signature 's' value");
        require(v == 27 || v == 28, "ECDSA: invalid signature 'v' value");
        bytes32 digest = keccak256(abi.encodePacked("\x19Ethereum Signed Message:\n32", hash));
        return ecrecover(digest, v, r, s);
    }

    function pay(Ticket calldata t) private {
        Payer storage p = payers[t.sender];
        uint256 round = rounds.currentRound();
        require(p.withdrawRound == 0 || p.withdrawRound > round, "sender is unlocked");
        require(
            p.deposit + p.reserve >= t.faceValue,
            "sender deposit and reserve insufficient to cover ticket face value"
        );
        uint256 amount = least(t.faceValue, p.deposit);
        p.deposit -= amount;
        uint256 claim = least(t.faceValue - amount, claimableReserve(t.sender, t.recipient));
        if (claim > 0) {
            p.reserve -= claim;
            p.claimedIn[round] += claim;
            p.claimedBy[round][t.recipient] += claim;
            amount += claim;
            emit ReserveClaimed(t.sender, t.recipient, claim);
        }
        if (amount > 0) {
            bonding.credit{value: amount}(t.recipient);
            emit WinningTicketTransfer(t.sender, t.recipient, amount);
        }
    }

    function announce(Ticket calldata t, uint256 rand) private {
        emit WinningTicketRedeemed(
            t.sender, t.recipient, t.faceValue, t.winProb, t.senderNonce, rand, t.auxData
        );
    }

    function least(uint256 a, uint256 b) private pure returns (uint256) {
        return a < b ? a : b;
    }
}

contract Feed {
    string public description = "ETH / USD";
    uint8 public constant decimals = 8;
    uint80 private roundId = 1;
    int256 private answer = 2000e8;
    uint256 private updatedAt = block.timestamp - 60;
    uint80 private answeredIn = 1;

    function latestRoundData() external view returns (uint80, int256, uint256, uint256, uint80) {
        return (roundId, answer, updatedAt, updatedAt, answeredIn);
    }

    function setRound(uint80 roundId_, int256 answer_, uint256 at, uint80 answeredIn_) external {
        (roundId, answer, updatedAt, answeredIn) = (roundId_, answer_, at, answeredIn_);
    }

    function setDescription(string calldata text) external {
        description = text;
    }
}
